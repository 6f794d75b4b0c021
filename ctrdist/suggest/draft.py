"""The commented job file that `ctrdist init` writes, and what is printed about it."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pydantic
import yaml

from ctrdist.config.data import Data
from ctrdist.config.load import Tree, with_key
from ctrdist.config.model import Model
from ctrdist.config.training import Tables, Train
from ctrdist.errors import JobError
from ctrdist.formats.columns import fold
from ctrdist.suggest.guess import guess_feature
from ctrdist.suggest.label import LabelGuess, guess_label
from ctrdist.suggest.leaks import leaks
from ctrdist.suggest.sample import Sample, TextKeys, take_sample
from ctrdist.suggest.schemas import CRITEO, MISSING_MARK
from ctrdist.suggest.sizing import BASE_BATCH, sized_defaults
from ctrdist.suggest.texts import Guess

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

    `given` has keys of `data`. Those that say how text is read, such as `encoding`, are obeyed.
    The caller has its own use for the `settled` columns, so they get no notes but of leaks.
    """
    sample = take_sample(patterns, _text_settings(given or {}))
    if positive is not None and len(labels) > 1:
        raise JobError("--positive is for one label; with several, see `positive` under `tasks`")
    named: Sequence[str | None] = labels or [None]
    label_guesses = [guess_label(sample, label, positive) for label in named]
    targets = {guess.column: guess for guess in label_guesses}
    guesses = {name: _guess(name, sample) for name in sample.names if name not in targets}
    left_out = [
        _left_out(name, guess)
        for name, guess in guesses.items()
        if not guess.settings and fold(name) not in map(fold, settled)
    ]
    if not any(guess.settings for guess in guesses.values()):
        reasons = "".join(f"\n{reason}" for reason in left_out)
        raise JobError(f"{patterns[0]} has no column to learn from, besides its label{reasons}")
    doubts = _doubts(sample, targets, guesses, settled)

    recipe = _recipe(sample.rows)
    data: Tree = {"train": list(patterns) if len(patterns) > 1 else patterns[0]}
    if as_tasks or len(targets) > 1:
        tasks = {name: _task(targets[label]) for label, name in task_names(targets).items()}
        task_lines = ["", *_section("tasks", tasks)]
        recipe["model"]["name"] = "mmoe"
    else:
        (target,) = targets.values()
        task_lines = [_line("task", "regression" if target.is_regression else "binary")]
        data |= target.settings
    data |= _reading(sample) | recipe.pop("data")
    count = f"{sample.size:,}" if sample.whole else f"about {sample.rows:,}"
    lines = [
        f"{FIRST_WORDS}{count} rows.",
        *(f"# Unsure: {_on_one_line(doubt)}" for doubt in doubts),
        _line("run_dir", run_dir),
        *task_lines,
        "",
        *_section("data", data),
        "",
        "features:",
        *(f"  {_feature_line(name, guess)}" for name, guess in guesses.items()),
        "",
        f"# train.lr is {Train().lr} and tables.lr {Tables().lr}. Left out, they follow a batch "
        f"of over {BASE_BATCH:,} rows.",
        *(_line(key, value) for key, value in recipe.items()),
    ]
    return Draft("\n".join(lines) + "\n", [*_decided(sample.text_keys), *left_out], doubts)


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
    shown = [_line(key, value) for key, value in keys.items() if key != "columns"]
    return [f"Text is read with {', '.join(shown)}"] if shown else []


def _task(label: LabelGuess) -> dict[str, str]:
    return label.settings | {"kind": "regression"} if label.is_regression else label.settings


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


def _recipe(rows: int) -> Tree:
    """The defaults for so many rows, and the other settings that are most often changed."""
    recipe: Tree = {
        "model": {key: Model.model_fields[key].default for key in ("name", "dim")},
        "train": {},
        "tables": {"optimizer": Tables().optimizer},
    }
    for key, value in sized_defaults(rows).items():
        if value is not None:
            recipe = with_key(recipe, key, value)
    return recipe | {"resources": {"workers": 1}}


def _left_out(name: str, guess: Guess) -> str:
    return f"{name!r} is left out: {guess.why}"


def _feature_line(name: str, guess: Guess) -> str:
    if not guess.settings:
        return f"# {_left_out(name, guess)}"
    line = _line(name, {"kind": "categorical"} | guess.settings)
    return f"{line}  # {guess.why}" if guess.why else line


def _section(name: str, keys: Mapping[str, object]) -> list[str]:
    return [f"{name}:", *(f"  {_line(key, value)}" for key, value in keys.items())]


def _on_one_line(comment: str) -> str:
    """A doubt may name a file, whose name may hold anything."""
    return "".join(character if character.isprintable() else "?" for character in comment)


def _line(key: str, value: object) -> str:
    """One line of YAML, `key: value`, quoted so that no character in a name can break it."""
    return f"{_flow(key)}: {_flow(value)}"


def _flow(value: object) -> str:
    is_simple = repr(value).isascii() and "\\" not in repr(value)
    in_brackets = yaml.safe_dump(
        [value],
        default_flow_style=True,
        default_style=None if is_simple else '"',
        sort_keys=False,
        allow_unicode=True,
        width=math.inf,
    )
    return in_brackets.strip()[1:-1]
