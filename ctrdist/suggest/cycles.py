"""The defaults for up to a few million rows, which are worth several epochs. See docs/defaults.md.

The tables learn fast and forget fast. Some rows are best learned in one pass and others in ten,
so the run trains ever longer cycles, and the validation rows choose among their ends.
"""

from typing import Any, NamedTuple

from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.config.keys import keys_of
from ctrdist.config.load import changed
from ctrdist.config.model import HEADS
from ctrdist.suggest.sizing import (
    BASE_BATCH,
    FEWEST_ROWS_TO_HOLD_OUT,
    batch_for,
    held_out_share,
    training_rows,
    two_digits,
)

HEAD = "nfm"
VERY_FEW_ROWS = 3_000
FEW_ROWS = 20_000
MANY_ROWS = 2_000_000
TOO_MANY_ROWS = 5_000_000
"""From here on, a job trains for one epoch."""

_USUAL_BATCH = 1024
_FEW_FIELDS = 8
_SUMMING_HEADS = ("lr", "fm", "wide_deep", "deepfm", "xdeepfm")
"""They add a term for each field straight to the logit, so a step of all fields may overshoot."""
_OWN_TUNING = (
    "tables.lr", "tables.initial_sum", "tables.l2", "tables.forget", "tables.replicate_up_to",
    "train.decay", "validation.patience", "validation.plateau_factor", "validation.every_steps",
)  # fmt: skip
"""A job that gives one of these has a schedule or table rates of its own."""


class Choice(NamedTuple):
    value: Any
    why: str = ""


def schedule_choices(rows: int) -> dict[str, Choice]:
    """Those that hold whatever the head and the optimizers are."""
    if rows < VERY_FEW_ROWS:
        epochs = Choice(40, "in ever longer cycles; so many, as an epoch has few steps")
    elif rows < MANY_ROWS:
        epochs = Choice(13, "in cycles of 1, 3 and 9")
    else:
        epochs = Choice(4, "in cycles of 1 and 3")
    largest_batch = _USUAL_BATCH if rows < MANY_ROWS else BASE_BATCH
    return {
        "train.batch_size": Choice(min(batch_for(rows), largest_batch), "for enough steps"),
        "train.epochs": epochs,
        "train.decay": Choice("cycles", "the run keeps the cycle that validates best"),
    }


def mlp_choices(rows: int) -> dict[str, Choice]:
    if rows < FEW_ROWS:
        return {
            "model.mlp.widths": Choice([256]),
            "model.mlp.dropout": Choice(0.4, "one layer and much dropout, for so few rows"),
        }
    return {
        "model.mlp.widths": Choice([128, 64]),
        "model.mlp.activation": Choice("silu"),
        "model.mlp.dropout": Choice(0.2, "a small MLP, as the tables hold most of the model"),
    }


def head_choices(rows: int) -> dict[str, Choice]:
    """For `HEAD` alone."""
    return {
        "model.dim": Choice(32, "as this head is cheap"),
        "model.normalised_mlp": Choice(rows >= FEW_ROWS, f"it pays from {FEW_ROWS:,} rows on"),
    }


def adam_choices(rows: int) -> dict[str, Choice]:
    """For the head, with a batch of up to `BASE_BATCH` rows."""
    if rows < VERY_FEW_ROWS:
        lr = Choice(1e-3, "as there are few steps")
    else:
        lr = Choice(3e-4 if rows < FEW_ROWS else 5e-4, "low, or the head learns rows by heart")
    weight_decay = min(two_digits(6 / max(rows, 1)), 1e-4)
    return {
        "train.lr": lr,
        "train.weight_decay": Choice(weight_decay, "more rows need less"),
        "tables.replicated_lr": Choice(0.003, "for the numbers' vectors, which start small"),
    }


def adagrad_choices(rows: int, factor: float = 1) -> dict[str, Choice]:
    """For the tables. A lower rate needs less shrinking."""
    lr, shrink = (0.3, 4) if rows < FEW_ROWS else (0.5, 3)
    return {
        "tables.lr": Choice(two_digits(lr * factor), "high, so that an id is learned in one epoch"),
        "tables.shrink": Choice(
            two_digits(shrink * factor**0.25), "so that a row's own label is forgotten by the next"
        ),
    }


def with_cycle_defaults(job: Job, earlier: Job | None = None) -> Job:
    """Fills in what the job leaves out, if it is to train in cycles.

    `earlier` is the job of the run whose tables this one starts from.
    """
    drawn = set(job.tune.space if job.tune else ())
    given = {name for name, key in keys_of(job).items() if key.given} | drawn
    if not _wants_cycles(job, given, earlier):
        return job
    rows = training_rows(job)
    if job.train.decay != "cycles" and not _suits_cycles(job, given, rows):
        return job
    if not _names_a_head(job, given):
        job = changed(job, {"model.name": HEAD})
    choices = schedule_choices(rows)
    if job.train.optimizer == "adam" and job.train.batch_size <= BASE_BATCH:
        choices |= adam_choices(rows)
        if "train.lr" in given:  # it then holds for the numbers too
            del choices["tables.replicated_lr"]
    if job.tables.is_adagrad and "tables.lr" not in drawn:  # or else each trial gets its own
        choices |= _table_choices(job, rows, given, earlier)
    if "model.mlp.widths" not in given:
        choices |= mlp_choices(rows)
    if job.model.name == HEAD and not job.model.head and "model.name" not in drawn:
        choices |= head_choices(rows)
    if _needs_a_split(job, given):
        choices["data.split.valid"] = Choice(held_out_share(rows))
    left_out = keys_of(job).keys() - given
    return changed(job, {name: one.value for name, one in choices.items() if name in left_out})


def _wants_cycles(job: Job, given: set[str], earlier: Job | None) -> bool:
    if job.train.decay == "cycles":
        return True
    if earlier and earlier.train.decay != "cycles":
        return False
    trains_on_all_rows = "train.epochs" in given and "valid" not in job.data.splits
    return job.tables.is_adagrad and given.isdisjoint(_OWN_TUNING) and not trains_on_all_rows


def _suits_cycles(job: Job, given: set[str], rows: int) -> bool:
    """Validation rows must choose among the cycles, unless the rows are too few for a second."""
    can_choose = "valid" in job.data.splits or _needs_a_split(job, given)
    return rows < TOO_MANY_ROWS and (can_choose or rows < FEWEST_ROWS_TO_HOLD_OUT)


def _needs_a_split(job: Job, given: set[str]) -> bool:
    """A job that fixes its epochs trains on all its rows."""
    chose_a_split = "valid" in job.data.splits or job.data.split.column
    return not chose_a_split and given.isdisjoint({"train.epochs", "data.split.valid"})


def _names_a_head(job: Job, given: set[str]) -> bool:
    """Also by a key that only other heads have, such as DeepFM's `merge`."""
    keys = {name.split(".")[1] for name in given if name.startswith("model.")}
    return bool(job.model.head or "name" in keys or keys - HEADS[HEAD].Settings.model_fields.keys())


def _table_choices(job: Job, rows: int, given: set[str], earlier: Job | None) -> dict[str, Choice]:
    if earlier:  # nothing shrinks, as that would forget the earlier run
        return {"tables.lr": Choice(earlier.tables.lr)}
    factor = 1.0
    if job.model.name in _SUMMING_HEADS or job.model.head:
        factor = min(_FEW_FIELDS / len(fields_of(job.features)), 1)
    choices = adagrad_choices(rows, factor)
    if "tables.lr" in given:
        return _slowed(choices, min(job.tables.lr / choices["tables.lr"].value, 1))
    if job.model.name == "fcn":  # its exponential network raises the embeddings to high powers
        return _slowed(choices, 0.2)
    return choices


def _slowed(choices: dict[str, Choice], factor: float) -> dict[str, Choice]:
    """A low rate couldn't make up for the usual shrinking."""
    return {name: Choice(two_digits(factor * one.value)) for name, one in choices.items()}
