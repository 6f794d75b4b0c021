"""The end of a drafted job file: the model and how it is trained, each choice with its reason."""

from collections.abc import Iterator, Mapping

from ctrdist.config.model import Model
from ctrdist.config.training import Tables, Train
from ctrdist.suggest import cycles
from ctrdist.suggest.cycles import Choice
from ctrdist.suggest.retrieval import retrieval_choices
from ctrdist.suggest.sizing import sized_defaults
from ctrdist.suggest.yaml_lines import yaml_line

Choices = dict[str, Choice]
_REASONS_FOR_MANY_ROWS = {
    "train.epochs": "one pass is enough for so many rows",
    "validation.every_steps": "up to ten times in the epoch",
}


def recipe_lines(rows: int, has_tasks: bool) -> list[str]:
    """A default that rests on other keys is a comment, so that it still follows an override."""
    if rows < cycles.TOO_MANY_ROWS:
        written, following = _for_cycles(rows, has_tasks)
    else:
        written, following = _for_one_epoch(rows)
    if has_tasks:
        written["model.name"] = Choice("mmoe", "each task mixes shared experts in its own way")
    written |= {"tables.optimizer": Choice(Tables().optimizer), "resources.workers": Choice(1)}
    return [
        *_nested_lines(written),
        "",
        "# Left out, these follow the head, the batch size and the optimizers. Here they are:",
        *(f"#   {yaml_line(key, value)}  ({why})" for key, (value, why) in following.items()),
    ]


def retrieval_lines(rows: int, model: str) -> list[str]:
    why = "the log has no times" if model == "two_tower" else "or hstu, or two_tower"
    following = retrieval_choices(rows, predicts_next_items=model != "two_tower")
    return [
        *_nested_lines({"model.name": Choice(model, why), "resources.workers": Choice(1)}),
        "",
        "# Left out, these follow the model and the rows. Here they are:",
        *(f"#   {yaml_line(key, value)}" for key, value in following.items()),
    ]


def _for_cycles(rows: int, has_tasks: bool) -> tuple[Choices, Choices]:
    head = Choice(cycles.HEAD, "an MLP on the embeddings and on their products")
    written = {"model.name": head} | cycles.mlp_choices(rows) | cycles.schedule_choices(rows)
    of_head = {} if has_tasks else cycles.head_choices(rows)
    return written, of_head | cycles.adam_choices(rows) | cycles.adagrad_choices(rows)


def _for_one_epoch(rows: int) -> tuple[Choices, Choices]:
    written = {f"model.{key}": Choice(Model.model_fields[key].default) for key in ("name", "dim")}
    for key, value in sized_defaults(rows).items():
        if value is not None and not key.startswith("data."):
            written[key] = Choice(value, _REASONS_FOR_MANY_ROWS.get(key, ""))
    following = {
        "train.lr": Choice(Train().lr, "higher for a larger batch"),
        "tables.lr": Choice(Tables().lr, "higher for a short run of larger batches"),
    }
    return written, following


def _nested_lines(choices: Mapping[str, Choice], indent: str = "") -> Iterator[str]:
    for first in dict.fromkeys(key.partition(".")[0] for key in choices):
        if first in choices:
            value, why = choices[first]
            line = indent + yaml_line(first, value)
            yield f"{line}  # {why}" if why else line
        else:
            prefix = f"{first}."
            inner = {k.removeprefix(prefix): v for k, v in choices.items() if k.startswith(prefix)}
            yield f"{indent}{first}:"
            yield from _nested_lines(inner, indent + "  ")
