"""The commented job file that `ctrdist init` writes."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import yaml

from ctrdist.config.load import Tree, with_key
from ctrdist.config.model import Model
from ctrdist.config.training import Tables, Train
from ctrdist.errors import JobError
from ctrdist.suggest.guess import MISSING_MARK, Guess, guess_feature, guess_label
from ctrdist.suggest.leaks import leaks
from ctrdist.suggest.sample import Sample, take_sample
from ctrdist.suggest.schemas import CRITEO
from ctrdist.suggest.sizing import sized_defaults

FIRST_WORDS = "# From a sample of "
"""How a drafted job file begins."""


def draft_job(
    patterns: Sequence[str],
    run_dir: str,
    labels: Sequence[str],
    positive: str | None,
    as_tasks: bool = False,
) -> tuple[str, list[str]]:
    """Returns the job file's text, and the guesses in it that are uncertain.

    With no `labels`, one is guessed. Several become `tasks`, and so does one with `as_tasks`.
    """
    sample = take_sample(patterns)
    if positive is not None and len(labels) > 1:
        raise JobError("--positive is for one label; with several, see `positive` under `tasks`")
    guessed = [guess_label(sample, label, positive) for label in labels]
    guessed = guessed or [guess_label(sample, None, positive)]
    targets = {target.settings["label"]: target for target in guessed}
    guesses = {
        name: guess_feature(name, sample)
        if name in sample.columns
        else Guess(why="two columns have this name" if name else "an index column without a name")
        for name in sample.names
        if name not in targets
    }
    if not any(guess.settings for guess in guesses.values()):
        raise JobError(f"{patterns[0]} has no column to learn from, besides its label")
    doubts = [target.doubt for target in targets.values() if target.doubt]
    doubts += [f"{name!r}: {guess.doubt}" for name, guess in guesses.items() if guess.doubt]
    kept = [name for name, guess in guesses.items() if guess.settings]
    for label, target in targets.items():
        which = f" (the label {label!r})" * (len(targets) > 1)
        doubts += [
            f"{n!r} {text}{which}" for n, text in leaks(sample, target.settings, kept).items()
        ]
    data = {"train": list(patterns) if len(patterns) > 1 else patterns[0]}
    recipe, tasks = _recipe(sample.rows), {}
    reading = _reading(sample) | recipe.pop("data")
    if as_tasks or len(targets) > 1:
        tasks = {name: _task(targets[label]) for label, name in task_names(targets).items()}
        recipe["model"]["name"] = "mmoe"
    else:
        data |= next(iter(targets.values())).settings
    count = f"{sample.size:,}" if sample.whole else f"about {sample.rows:,}"
    lines = [
        f"{FIRST_WORDS}{count} rows.",
        *(f"# Unsure: {doubt}" for doubt in doubts),
        _line("run_dir", run_dir),
        *(["\ntasks:"] if tasks else [_line("task", data.pop("task", "binary"))]),
        *(f"  {_line(name, task)}" for name, task in tasks.items()),
        "\ndata:",
        *(f"  {_line(key, value)}" for key, value in (data | reading).items()),
        "\nfeatures:",
        *(f"  {_feature_line(name, guess)}" for name, guess in guesses.items()),
        "",
        *(_line(key, value) for key, value in recipe.items()),
    ]
    return "\n".join(lines) + "\n", doubts


def task_names(labels: Iterable[str]) -> dict[str, str]:
    """For each label column, a distinct name that a task may have."""
    names: dict[str, str] = {}
    for label in labels:
        name = re.sub(r"[^\w-]+", "_", label)
        names[label] = f"{name}_{len(names)}" if name in names.values() else name
    return names


def _task(label: Guess) -> dict[str, Any]:
    return {"kind" if key == "task" else key: value for key, value in label.settings.items()}


def _reading(sample: Sample) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if not sample.has_header:
        own = [name for name in sample.names if name in CRITEO or name.startswith("column")]
        settings["columns"] = ["label", "I1..I13", "C1..C26"] if own == list(CRITEO) else own
    texts = (column for column in sample.columns.values() if pa.types.is_string(column.type))
    if any(pc.any(pc.equal(pc.utf8_trim_whitespace(c), MISSING_MARK)).as_py() for c in texts):
        settings["missing"] = MISSING_MARK
    return settings


def _recipe(rows: int) -> Tree:
    """The defaults for so many rows, and the other settings that are most often changed."""
    tables = Tables()
    recipe: Tree = {
        "model": {"name": Model().name, "dim": Model().dim},
        "train": {"lr": Train().lr},
        "tables": {"optimizer": tables.optimizer, "lr": tables.lr},
    }
    for key, value in sized_defaults(rows).items():
        if value is not None:
            recipe = with_key(recipe, key, value)
    return recipe | {"resources": {"workers": 1}}


def _feature_line(name: str, guess: Guess) -> str:
    if not guess.settings:
        return f"# {name!r} is left out: {guess.why}"
    settings = {"kind": "categorical"} | guess.settings
    return _line(name, settings) + f"  # {guess.why}" * bool(guess.why)


def _line(key: str, value: Any) -> str:
    """One line of YAML, `key: value`, quoted so that no character in a name can break it."""

    def flow(thing: Any) -> str:
        style = None if repr(thing).isascii() and "\\" not in repr(thing) else '"'
        options: Any = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
        text = yaml.safe_dump([thing], default_flow_style=True, default_style=style, **options)
        return str(text).strip()[1:-1]

    return f"{flow(key)}: {flow(value)}"
