"""Guesses for a log without a label, whose rows are events: a job for retrieval."""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.config.load import Tree
from ctrdist.errors import JobError
from ctrdist.features.cells import NUMBER
from ctrdist.formats.columns import fold
from ctrdist.suggest.guess import TIME, TIME_NAME, guess_ids
from ctrdist.suggest.label import has_a_label
from ctrdist.suggest.logs import HISTORY, LogGuess, guess_log, item_column, spelled, user_column
from ctrdist.suggest.retrieval import attributes_of
from ctrdist.suggest.sample import Sample
from ctrdist.suggest.texts import Guess

_OF_THE_EVENT = Guess(why="a request may not know it; if it does, make it a feature")


class EventsGuess(NamedTuple):
    retrieval: Tree
    model: str
    log: LogGuess


def guess_events(
    sample: Sample, guesses: Mapping[str, Guess], given: Mapping[str, object]
) -> EventsGuess | None:
    """None unless `given` asks for retrieval, or the log has a user and an item, and no label."""
    is_asked = any(given.get(key) for key in ("retrieval", "user", "item"))
    if not is_asked and has_a_label(sample):
        return None
    joins = given.get("join")
    keys = {spelled(sample, key): None for key in joins} if isinstance(joins, Mapping) else {}
    as_ids = dict.fromkeys(sample.columns, Guess({"min_count": 1}))
    user = spelled(sample, given["user"]) if given.get("user") else user_column(keys, as_ids)
    item = spelled(sample, given["item"]) if given.get("item") else item_column(keys, as_ids, user)
    if not (user and item):
        if is_asked:
            raise JobError(f"no column looks like the {'item' if user else 'user'}; name both")
        return None

    if user == item:
        raise JobError(f"--user and --item must be two columns, but both are {user!r}")

    doubts = []
    if not (given.get("user") and given.get("item")):
        doubts.append(
            f"took each row for an event in which the {user!r} chose the {item!r}, so the task is "
            "retrieval (--user, --item, or --label for a ranker)"
        )
    times = [
        name for name in sample.columns if guesses[name] == TIME or _is_numeric_time(name, sample)
    ]
    time = given.get("time")
    if not time and len(times) == 1:
        time = times[0]
        doubts.append(f"took {time!r} for the time that orders the events (--time)")
    others = {fold(name) for name, guess in guesses.items() if guess.settings}
    others -= {fold(user), fold(item), fold(str(time))}
    of_item = attributes_of(sample, item, others)
    of_user = attributes_of(sample, user, others - set(map(fold, of_item)))
    own = {
        name: _OF_THE_EVENT if fold(name) in others and name not in (*of_item, *of_user) else guess
        for name, guess in guesses.items()
    }
    own |= {name: _ids(name, sample) for name in (user, item)}
    log = guess_log(sample, own, None, {**given, "time": time})
    history = {"kind": "sequence", "target": item, "built": {"by": user}}
    name = HISTORY if HISTORY not in map(fold, log.features) else f"built_{HISTORY}"
    log.features[name] = Guess(dict(history), "built from the log's earlier events")
    if time:
        log.features[user] = Guess(why="the history says more of a user, and of a new one too")
    retrieval = {"user": user, "item": item, "item_features": of_item}
    model = "sasrec" if time else "two_tower"
    return EventsGuess(retrieval, model, log._replace(doubts=doubts + log.doubts))


def _is_numeric_time(name: str, sample: Sample) -> bool:
    is_named = TIME_NAME.search(name) and sample.columns[name].type == pa.string()
    return bool(is_named and pc.all(pc.match_substring_regex(sample.columns[name], NUMBER)).as_py())


def _ids(name: str, sample: Sample) -> Guess:
    """Even one event says something of a user or an item."""
    guess = guess_ids(name, sample)
    return guess if "hash_size" in guess.settings else Guess({"min_count": 1}, guess.why)
