"""The commented job file that `ctrdist init` writes, and what is printed about it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from ctrdist.config.data import Data
from ctrdist.config.load import Tree
from ctrdist.errors import JobError
from ctrdist.formats.columns import fold
from ctrdist.suggest import cycles
from ctrdist.suggest.events import EventsGuess, guess_events
from ctrdist.suggest.guess import guess_feature
from ctrdist.suggest.label import LabelGuess, guess_label, rarer_share
from ctrdist.suggest.leaks import leaks
from ctrdist.suggest.logs import guess_log
from ctrdist.suggest.rare_labels import share_to_hold_out, task_weights
from ctrdist.suggest.recipe import recipe_lines, retrieval_lines
from ctrdist.suggest.retrieval import split_for
from ctrdist.suggest.sample import Sample, TextKeys, take_sample
from ctrdist.suggest.schemas import CRITEO, MISSING_MARK
from ctrdist.suggest.sizing import held_out_share
from ctrdist.suggest.texts import Guess
from ctrdist.suggest.trends import with_trends
from ctrdist.suggest.yaml_lines import yaml_line

FIRST_WORDS = "# From a sample of "
"""How a drafted job file begins."""


class Draft(NamedTuple):
    text: str
    decisions: list[str]
    """Lines to print: how text is read, and each column that is left out."""
    doubts: list[str]
    """The guesses that are unsure."""


def draft_job(
    patterns: Sequence[str],
    run_dir: str,
    labels: Sequence[str],
    positive: str | None,
    as_tasks: bool = False,
    given: Mapping[str, object] | None = None,
    settled: Collection[str] = (),
) -> Draft:
    """With no `labels`, one is guessed. Several become `tasks`, and so does one with `as_tasks`.

    `given` has keys of `data`. Those that say how text is read, such as `encoding`, are obeyed,
    and so are `join`, `time` and `group`. `retrieval`, `user` and `item` ask for that task.
    The caller has its own use for the `settled` columns, so they get no notes but of leaks.
    """
    sample = take_sample(patterns, _text_settings(given or {}))
    if positive is not None and len(labels) > 1:
        raise JobError("--positive is for one label; with several, see `positive` under `tasks`")
    guess_of = cache(partial(_guess, sample=sample))
    if not labels and positive is None:
        guesses = {name: guess_of(name) for name in sample.names}
        events = guess_events(sample, guesses, given or {})
        if events:
            return _for_retrieval(patterns, run_dir, sample, events)
    elif given and (given.get("user") or given.get("item")):
        raise JobError("--user and --item are for retrieval, which has no label")
    named: Sequence[str | None] = labels or [None]
    label_guesses = [guess_label(sample, label, positive) for label in named]
    targets = {guess.column: guess for guess in label_guesses}
    guesses = {name: guess_of(name) for name in sample.names if name not in targets}
    shares = [rarer_share(sample, target) for target in targets.values()]
    if shares[0] and sample.rows < cycles.TOO_MANY_ROWS:
        guesses = with_trends(guesses, sample, label_guesses[0])
    log = guess_log(sample, guesses, label_guesses[0], given or {})
    own_guesses = {name: log.features[name] for name in guesses}
    guesses = log.features
    left_out = [
        _left_out(name, guess)
        for name, guess in guesses.items()
        if not guess.settings and fold(name) not in map(fold, settled)
    ]
    if not any(guess.settings for guess in guesses.values()):
        reasons = "".join(f"\n{reason}" for reason in left_out)
        raise JobError(f"{patterns[0]} has no column to learn from, besides its label{reasons}")
    doubts = _doubts(sample, targets, own_guesses, settled) + log.doubts

    has_tasks = as_tasks or len(targets) > 1
    data: Tree = {"train": list(patterns) if len(patterns) > 1 else patterns[0]}
    if has_tasks:
        task_lines = ["", *_task_lines(targets, task_weights(shares))]
    else:
        (target,) = targets.values()
        task_lines = [yaml_line("task", "regression" if target.is_regression else "binary")]
        data |= target.settings
    held_out = held_out_share(sample.rows)
    if sample.rows < cycles.TOO_MANY_ROWS:
        held_out = share_to_hold_out(sample.rows, shares)
    data |= _reading(sample) | log.data | {"split": {"valid": held_out}}
    text = _text(
        sample, run_dir, doubts, task_lines, data, guesses, recipe_lines(sample.rows, has_tasks)
    )
    return Draft(text, [*_decided(sample.text_keys), *left_out], doubts)


def _for_retrieval(
    patterns: Sequence[str], run_dir: str, sample: Sample, events: EventsGuess
) -> Draft:
    features, doubts = events.log.features, events.log.doubts
    data: Tree = {"train": list(patterns) if len(patterns) > 1 else patterns[0]}
    data |= _reading(sample) | events.log.data
    data["split"] = split_for(sample.rows, events.retrieval["user"], "time" in data)
    task_lines = [yaml_line("task", "retrieval"), yaml_line("retrieval", events.retrieval)]
    recipe = retrieval_lines(sample.rows, events.model)
    left_out = [_left_out(name, guess) for name, guess in features.items() if not guess.settings]
    text = _text(sample, run_dir, doubts, task_lines, data, features, recipe)
    return Draft(text, [*_decided(sample.text_keys), *left_out], doubts)


def _text(
    sample: Sample,
    run_dir: str,
    doubts: Sequence[str],
    task_lines: Sequence[str],
    data: Tree,
    guesses: Mapping[str, Guess],
    recipe: Sequence[str],
) -> str:
    count = f"{sample.size:,}" if sample.whole else f"about {sample.rows:,}"
    lines = [
        f"{FIRST_WORDS}{count} rows.",
        *(f"# Unsure: {_on_one_line(doubt)}" for doubt in doubts),
        yaml_line("run_dir", run_dir),
        *task_lines,
        "",
        *_section("data", data),
        "",
        "features:",
        *(f"  {_feature_line(name, guess)}" for name, guess in guesses.items()),
        "",
        *recipe,
    ]
    return "\n".join(lines) + "\n"


def task_names(labels: Iterable[str]) -> dict[str, str]:
    """For each label column, a distinct name that a task may have."""
    names: dict[str, str] = {}
    for label in labels:
        name = re.sub(r"[^\w-]+", "_", label)
        names[label] = f"{name}_{len(names)}" if name in names.values() else name
    return names


def _text_settings(given: Mapping[str, object]) -> Data:
    keys = {key: value for key, value in given.items() if key in TextKeys.__annotations__}
    try:
        return Data.model_validate({key: value for key, value in keys.items() if value is not None})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise JobError(f"data.{problem['loc'][0]}: {reason}") from None


def _guess(name: str, sample: Sample) -> Guess:
    if name in sample.columns:
        return guess_feature(name, sample)
    return Guess(why="two columns have this name" if name else "an index, or else it has no name")


def _doubts(
    sample: Sample,
    targets: Mapping[str, LabelGuess],
    guesses: Mapping[str, Guess],
    settled: Collection[str],
) -> list[str]:
    by_column = {name: target.doubt for name, target in targets.items() if target.doubt}
    by_column |= {name: f"{name!r}: {one.doubt}" for name, one in guesses.items() if one.doubt}
    doubts = [doubt for name, doubt in by_column.items() if fold(name) not in map(fold, settled)]
    for label, target in targets.items():
        which = f" (the label {label!r})" if len(targets) > 1 else ""
        doubts += [f"{warning}{which}" for warning in leaks(sample, target, guesses)]
    return doubts


def _decided(keys: TextKeys) -> list[str]:
    """Nothing for files of typed columns, which leave nothing to decide."""
    shown = [yaml_line(key, value) for key, value in keys.items() if key != "columns"]
    return [f"Text is read with {', '.join(shown)}"] if shown else []


def _task_lines(targets: Mapping[str, LabelGuess], weights: Sequence[float]) -> list[str]:
    lines = ["tasks:"]
    for (label, name), weight in zip(task_names(targets).items(), weights, strict=True):
        keys: Tree = dict(targets[label].settings)
        if targets[label].is_regression:
            keys["kind"] = "regression"
        if weight == 1:
            lines.append(f"  {yaml_line(name, keys)}")
        else:
            lines.append(
                f"  {yaml_line(name, keys | {'weight': weight})}  # a rarer label weighs more"
            )
    return lines


def _reading(sample: Sample) -> Tree:
    settings: Tree = dict(sample.text_keys)
    if "columns" in settings:
        is_criteo = tuple(settings["columns"]) == CRITEO
        settings["columns"] = (
            ["label", "I1..I13", "C1..C26"] if is_criteo else [*settings["columns"]]
        )
    texts = (column for column in sample.columns.values() if pa.types.is_string(column.type))
    if any(pc.equal(pc.utf8_trim_whitespace(text), MISSING_MARK).true_count for text in texts):
        settings["missing"] = MISSING_MARK
    return settings


def _left_out(name: str, guess: Guess) -> str:
    return f"{name!r} is left out: {guess.why}"


def _feature_line(name: str, guess: Guess) -> str:
    if not guess.settings:
        return f"# {_left_out(name, guess)}"
    line = yaml_line(name, {"kind": "categorical"} | guess.settings)
    return f"{line}  # {guess.why}" if guess.why else line


def _section(name: str, keys: Mapping[str, object]) -> list[str]:
    return [f"{name}:", *(f"  {yaml_line(key, value)}" for key, value in keys.items())]


def _on_one_line(comment: str) -> str:
    """A doubt may name a file, whose name may hold anything."""
    return "".join(character if character.isprintable() else "?" for character in comment)
