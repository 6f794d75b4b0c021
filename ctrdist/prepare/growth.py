"""How an update changes the vocabularies, and the counts of rare ids that it hands to the next.

An updated encoder also has `history/update`, which counts the updates, and `history/seen/TABLE`:
for each key, the last update whose rows had it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctrdist import storage
from ctrdist.errors import Damaged
from ctrdist.features.encoder import Encoder
from ctrdist.features.keyed import KeyedFeature
from ctrdist.features.vocabulary import GENERATIONS, Vocabulary
from ctrdist.prepare import counting
from ctrdist.prepare.counting import Admission, Counts, Entries
from ctrdist.prepare.engine import Engine
from ctrdist.side.files import SideFolder
from ctrdist.side.table import SideSpec
from ctrdist.stored.formats import COUNTS


@dataclass(frozen=True)
class Earlier:
    """What an update takes from the run before it."""

    encoder: Encoder
    rare: Sequence[Counts]
    held_out: Sequence[storage.File] = ()
    """Raw rows that it did not train on."""
    side: SideFolder | None = None
    """With its histories."""

    @property
    def side_specs(self) -> list[SideSpec]:
        return self.side.specs(self.encoder.job) if self.side else []

    @property
    def next_update(self) -> int:
        return int(self.encoder.fitted.get("history/update", [0])[0]) + 1


def grown(
    earlier: Earlier,
    features: Mapping[str, KeyedFeature],
    new: list[Counts],
    uri: str,
    engine: Engine,
) -> tuple[dict[str, np.ndarray], counting.Counted]:
    """Returns the fitted vocabularies and their counts. `features` has each table's settings.

    A key that was in the vocabulary counts as `min_count`, and its count in the new rows.
    Files of counts know a table by its number. That is stable, as added features come last.
    """
    update = earlier.next_update
    old: dict[str, Vocabulary] = {}
    old_entries: list[Entries] = []
    admissions: dict[str, Admission] = {}
    for table, feature in features.items():
        old[table] = Vocabulary.of(earlier.encoder.fitted, table)
        seen = earlier.encoder.fitted.get(f"history/seen/{table}", 0)
        old_entries.append(Entries(old[table].keys, feature.min_count, seen))
        seen_since = update + 1 - feature.expire_after if feature.expire_after else 0
        admissions[table] = Admission(feature.min_count, seen_since)
    file = f"{uri}/work/known.parquet"
    known = Counts(file, counting.write_entries(file, old_entries))
    counted = counting.vocabularies([known, *earlier.rare, *new], admissions, uri, engine)
    fitted = {f"history/seen/{table}": seen for table, seen in counted.seen.items()}
    for table, keys in counted.keys.items():
        fitted |= old[table].changed_to(keys).fitted(table)
    return fitted, counted


def generations(earlier: Encoder, fitted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Counts the rows that change hands, so that a new id doesn't get an expired one's crosses."""
    tables = {str(part.table) for field in earlier.fields for part in field.crosses if part.counted}
    state = {}
    for table in tables:
        old = Vocabulary.of(earlier.fitted, table)
        new = Vocabulary.of(fitted, table)
        counts = np.zeros(new.size, np.int32)
        counts[: old.size] = earlier.fitted.get(GENERATIONS + table, 0)
        gained = new.rows_gained_since(old)
        counts[gained[gained < old.size]] += 1
        if counts.any():
            state[GENERATIONS + table] = counts
    return state


def save_rare(uri: str, files: Sequence[Counts]) -> None:
    """Lists the files in `uri/counts`."""
    listed = {file.uri.rpartition("/")[2]: file.entries for file in files}
    COUNTS.write(f"{uri}/counts/counts.json", {"files": listed})


def load_rare(uri: str) -> list[Counts] | None:
    """None if prepared data or a run folder has no counts."""
    index = COUNTS.read(f"{uri}/counts/counts.json")
    if not index:
        return None
    return [Counts(f"{uri}/counts/{name}", entries) for name, entries in index["files"].items()]


def check_rare(files: Sequence[Counts]) -> None:
    def damaged(cause: Exception) -> Damaged:
        return Damaged(f"{file.uri} is lost or damaged ({cause})")

    for file in files:
        with storage.decoding(file.uri, damaged) as source:
            source.parquet()
