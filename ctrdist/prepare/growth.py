"""How an update changes the vocabularies, and the counts of rare ids that it hands to the next.

An updated encoder also has `history/update`, which counts the updates, and `history/seen/TABLE`:
for each key, the last update whose rows had it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctrdist import storage
from ctrdist.config.features import Feature
from ctrdist.errors import Damaged
from ctrdist.features.encoder import Encoder
from ctrdist.features.vocabulary import GENERATIONS, Vocabulary
from ctrdist.prepare import counting
from ctrdist.prepare.counting import Admission, Counts
from ctrdist.prepare.engine import Engine
from ctrdist.stored.formats import COUNTS


@dataclass(frozen=True)
class Earlier:
    """What an update takes from the run before it."""

    encoder: Encoder
    rare: Sequence[Counts]
    held_out: Sequence[storage.File] = ()
    """Raw rows that it did not train on."""

    @property
    def next_update(self) -> int:
        return int(self.encoder.fitted.get("history/update", [0])[0]) + 1


def grown(
    earlier: Earlier, features: Mapping[str, Feature], new: list[Counts], uri: str, engine: Engine
) -> tuple[dict[str, np.ndarray], counting.Counted]:
    """Returns the fitted vocabularies and their counts. `features` has each table's settings.

    A key that was in the vocabulary counts as `min_count`, and its count in the new rows.
    Files of counts know a table by its number. That is stable, as added features come last.
    """
    fitted, update = earlier.encoder.fitted, earlier.next_update
    old = {table: Vocabulary.of(fitted, table) for table in features}
    admitted = (
        (old[table].keys, own.min_count, fitted.get(f"history/seen/{table}", 0))
        for table, own in features.items()
    )
    known = Counts(file := f"{uri}/work/known.parquet", counting.write_entries(file, admitted))
    admissions = {
        table: Admission(own.min_count, update + 1 - own.expire_after if own.expire_after else 0)
        for table, own in features.items()
    }
    counted = counting.vocabularies([known, *earlier.rare, *new], admissions, uri, engine)
    found = {f"history/seen/{table}": seen for table, seen in counted.seen.items()}
    for table, keys in counted.keys.items():
        found |= old[table].changed_to(keys).fitted(table)
    return found, counted


def generations(earlier: Encoder, fitted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Counts the rows that change hands, so that a new id doesn't get an expired one's crosses."""
    crosses = (field for field in earlier.fields if field.feature.kind == "cross")
    crossed = {name for cross in crosses for name in cross.feature.columns or ()}
    tables = {str(f.table) for f in earlier.fields if f.name in crossed and f.counted}
    found = {}
    for table in tables:
        old, new = Vocabulary.of(earlier.fitted, table), Vocabulary.of(fitted, table)
        counts, gained = np.zeros(new.size, np.int32), new.rows_gained_since(old)
        counts[: old.size] = earlier.fitted.get(GENERATIONS + table, 0)
        counts[gained[gained < old.size]] += 1
        if counts.any():
            found[GENERATIONS + table] = counts
    return found


def save_rare(uri: str, files: Sequence[Counts]) -> None:
    """Lists the files in `uri/counts`."""
    listed = {file.uri.rpartition("/")[2]: file.entries for file in files}
    COUNTS.write(f"{uri}/counts/counts.json", {"files": listed})


def load_rare(uri: str) -> list[Counts] | None:
    """None if prepared data or a run folder has no counts."""
    if not (index := COUNTS.read(f"{uri}/counts/counts.json")):
        return None
    return [Counts(f"{uri}/counts/{name}", entries) for name, entries in index["files"].items()]


def check_rare(files: Sequence[Counts]) -> None:
    def damaged(cause: Exception) -> Damaged:
        return Damaged(f"{file.uri} is lost or damaged ({cause})")

    for file in files:
        with storage.decoding(file.uri, damaged) as source:
            source.parquet()
