"""The rows that `data.split` holds out, kept as they were read. The next update trains on them."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.formats.arrays import plain
from ctrdist.formats.parse import Raw
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.passes import PieceName


def chosen_rows(raw: Raw, columns: Sequence[str], chosen: np.ndarray) -> pa.Table:
    return pa.table({name: plain(raw.columns[name]).filter(chosen) for name in columns})


def write_rows(
    folder: PreparedFolder, piece: str, by_split: Mapping[str, Sequence[pa.Table]]
) -> list[str]:
    """Returns the names of the files. A split has several if the input's files differ in type."""
    names = []
    for split, tables in sorted(by_split.items()):
        for number, (_, alike) in enumerate(itertools.groupby(tables, lambda table: table.schema)):
            name = f"{split}-{PieceName.parse(piece).place}-{number}.parquet"
            content = pa.BufferOutputStream()
            pq.write_table(pa.concat_tables(alike), content, write_page_checksum=True)
            storage.write(f"{folder.held_out}/{name}", content.getvalue())
            names.append(name)
    return names
