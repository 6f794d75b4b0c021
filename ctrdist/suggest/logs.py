"""Guesses for a log that comes with side tables, a time or groups."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ctrdist.config.data import Data
from ctrdist.config.load import Tree
from ctrdist.config.section import listed
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.frames import paths_in
from ctrdist.suggest.guess import TIME, guess_feature, guess_ids
from ctrdist.suggest.label import LabelGuess
from ctrdist.suggest.sample import Sample, take_sample
from ctrdist.suggest.texts import Guess

HISTORY = "history"
_USER_NAME = re.compile(r"user|^uid$|customer|member|visitor", re.I)
_ITEM_NAME = re.compile(r"^(item|product|video|movie|article|song|track|ad|sku)([\W_]?id)?$", re.I)


class LogGuess(NamedTuple):
    data: Tree
    """The keys `join`, `time` and `group`, where there are any."""
    features: dict[str, Guess]
    """For the log's own columns, those of the side tables, and a history."""
    doubts: list[str]


def guess_log(
    sample: Sample,
    guesses: Mapping[str, Guess],
    label: LabelGuess | None,
    given: Mapping[str, object],
) -> LogGuess:
    """`guesses` are those for the log's own columns, and `given` has keys of `data`.

    Without a label, the caller adds the history.
    """
    joins = given.get("join")
    side_files = {
        spelled(sample, key): paths_in(listed(places)) or []
        for key, places in (joins.items() if isinstance(joins, Mapping) else ())
        if places is not None
    }
    data: Tree = {}
    features = dict(guesses)
    doubts = []
    if side_files:
        data["join"] = {key: f if len(f) > 1 else f[0] for key, f in side_files.items()}
    times = [name for name, guess in guesses.items() if guess == TIME]
    if given.get("time"):
        data["time"] = spelled(sample, given["time"])
    elif side_files and len(times) == 1:
        data["time"] = times[0]
        doubts.append(f"took {times[0]!r} for the time that orders the events (--time)")
    if "time" in data:
        features[data["time"]] = Guess(why="it orders the events")
    user = user_column(side_files, guesses)
    if given.get("group"):
        data["group"] = spelled(sample, given["group"])
        if data["group"] != user:
            features[data["group"]] = Guess(why="it names the rows that are ranked together")

    taken = {*map(fold, sample.names)}
    for key, files in side_files.items():
        if features.get(key, Guess()).settings.get("kind") == "numeric":
            features[key] = guess_ids(key, sample)
        side = take_sample(files, Data(encoding=sample.text_keys.get("encoding")))
        positions(files[0], [key], side.names)
        for name in side.columns:
            if fold(name) not in taken:
                features[name] = guess_feature(name, side)
                doubts += [f"{name!r}: {features[name].doubt}"] if features[name].doubt else []
        taken.update(map(fold, side.names))
    item = item_column(side_files, features, user)
    if label and "time" in data and user and item and HISTORY not in taken:
        features[HISTORY] = _history(user, item, label)
    return LogGuess(data, features, doubts)


def user_column(keys: Mapping[str, object], guesses: Mapping[str, Guess]) -> str | None:
    """A side table's key is likelier than a column such as `user_age`."""
    ids = [name for name, guess in guesses.items() if _is_of_ids(guess)]
    named = [name for name in (*keys, *sorted(ids, key=len)) if _USER_NAME.search(name)]
    return next(iter(named), None)


def item_column(
    keys: Mapping[str, object], guesses: Mapping[str, Guess], user: str | None
) -> str | None:
    ids = [name for name, guess in guesses.items() if _is_of_ids(guess) and name != user]
    likely = [*filter(_ITEM_NAME.match, ids), *(name for name in ids if name in keys)]
    return next(iter(likely), None)


def _is_of_ids(guess: Guess) -> bool:
    return bool(guess.settings) and "kind" not in guess.settings


def _history(user: str, item: str, label: LabelGuess) -> Guess:
    built = {"by": user} if label.is_regression else {"by": user, "where": label.column}
    settings: dict[str, object] = {"kind": "sequence", "target": item, "built": built}
    return Guess(settings, "built from the log's earlier events")


def spelled(sample: Sample, given: object) -> str:
    """The log's own spelling of a column's name."""
    name = str(given)
    return sample.names[positions("the data", [name], sample.names)[name]]
