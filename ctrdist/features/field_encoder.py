"""What a kind of feature does for one of its fields, from the cells to the encoded columns.

A kind must say how it reads cells. If its field has a table, it also gives `table_rows` and `ids`,
and otherwise `dense`. All the rest has a default.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import numpy as np
import pyarrow as pa

from ctrdist.config.features import Feature, Field, Markers
from ctrdist.features import cells
from ctrdist.features.cells import Cells
from ctrdist.features.layout import FieldColumns
from ctrdist.features.parsed import Marks, Parsed
from ctrdist.features.stacks import Stacks
from ctrdist.formats.parse import Raw

Settings = TypeVar("Settings", bound=Feature)
Column = TypeVar("Column", bound=Parsed)
Array: TypeAlias = np.ndarray | pa.Array
Fitted = Mapping[str, np.ndarray]
"""What an encoder has learned from the training rows, by names such as `bounds/price`."""
CellWriter = Callable[[object], object]


class EncoderState(NamedTuple):
    """What all the fields of an encoder share."""

    fitted: Fitted
    counting: bool
    """Whether the vocabularies are still to be made."""
    old_spelling: bool
    """Whether the job has `legacy: [spelling]`."""


class Fitter(Protocol):
    """Learns a field's state, other than a vocabulary, in one pass over the training rows."""

    def observed(self, parsed: Any, training: np.ndarray) -> np.ndarray:
        """What it needs of the rows that `training` marks."""

    def summary(self, observed: np.ndarray, stride: int) -> list[Any]:
        """A whole chunk's observations, shortened and in JSON's types. Taking one in `stride` of
        them keeps a sample of all chunks small."""

    def fitted(self, summaries: list[Any]) -> Fitted:
        """From all the summaries, joined in any order."""


class FieldEncoder(Generic[Settings, Column]):
    def __init__(self, field: Field, markers: Markers, state: EncoderState) -> None:
        self.field = field
        self.feature = cast(Settings, field.feature)
        self.markers = markers
        self.state = state

    # Reading. This works before the field is fitted, and rejects the rows that it can't read. It
    # runs for each request too, so its time for one row matters.

    def read(self, raw: Raw, earlier: Mapping[str, Parsed]) -> Column:
        """`earlier` has the field that this one stands `beside`."""
        return self.read_cells(cells.cells(raw, self.field.column))

    def read_cells(self, column: Cells) -> Column:
        """`Predictor.vectors` calls it too. If the field holds lists, each cell is then one id."""
        raise NotImplementedError

    def cell_writer(self) -> CellWriter | None:
        """Needed if Arrow would change the meaning of a Python value that stands in a list beside
        other types. It turns such a value into text, and leaves any other as it is."""
        return None

    def uniform(self, column: Cells) -> pa.Array:
        """The cells in one type, whichever they came in, so that files and side tables can be
        joined. They must read as before. A cell without a value is null."""
        return cells.blanks_as_nulls(cells.any_texts(column))

    def marks(self, parsed: Column, ids: np.ndarray | None, chosen: np.ndarray) -> Marks:
        return parsed.marks(chosen)

    # Fitting

    def fitter(self) -> Fitter | None:
        """None if there is nothing, or nothing more, to learn."""
        return None

    def keys(self, parsed: Column) -> np.ndarray:
        """For a counted or hashed field: the keys that choose its table's rows."""
        raise NotImplementedError

    @property
    def sizing_key(self) -> str | None:
        """If only the training rows tell the field's size: the job key that would tell it too."""
        return None

    # A field with a table

    @property
    def table_rows(self) -> int:
        raise NotImplementedError

    def ids(self, parsed: Column) -> np.ndarray:
        """int32: the table row of each value. Row 0 is that of a missing value."""
        raise NotImplementedError

    def crossed_ids(self, ids: Mapping[str, np.ndarray]) -> np.ndarray:
        """For a field that `crosses` others, in place of reading: its ids, from theirs."""
        raise NotImplementedError

    def id_columns(
        self, parsed: Column, ids: np.ndarray, names: FieldColumns, count: int
    ) -> dict[str, Array]:
        """The encoded columns of its lookups, for `count` rows."""
        return {names.lookups[0].ids: ids}

    # A field without a table, or with a rank

    @property
    def vector_length(self) -> int:
        raise NotImplementedError

    @property
    def takes_logarithm(self) -> bool:
        """A logarithm's last bit depends on the CPU, so checksums take the parsed number."""
        return False

    def dense(self, parsed: Column) -> Array:
        """float32: a number for each row, or a list of `vector_length` of them."""
        raise NotImplementedError

    # Scoring

    def join(self, stacks: Stacks) -> None:
        """Enters the fast path for small requests. Any field works as one of its `others`."""
        stacks.others.append(self.field)

    def recipe(self) -> dict[str, Any]:
        """The kind's own keys in the field's entry of `encoding.json`. See docs/onnx.md."""
        return {}
