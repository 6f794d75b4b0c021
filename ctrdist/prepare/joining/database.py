"""A DuckDB database for one part. What doesn't fit its memory goes to the temporary folder."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator

import duckdb
import pyarrow as pa

from ctrdist.formats.arrays import with_bytes_as_texts, with_texts_as_bytes

MEMORY_LIMIT = "512MB"


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    def load(self, name: str, tables: Iterable[pa.Table]) -> None:
        """There must be at least one."""
        for number, table in enumerate(tables):
            relation = self._connection.from_arrow(_converted(table, with_texts_as_bytes))
            if number:
                relation.insert_into(name)
            else:
                relation.create(name)

    def run(self, statement: str) -> None:
        self._connection.execute(statement)

    def table(self, query: str) -> pa.Table:
        return _converted(self._connection.sql(query).to_arrow_table(), with_bytes_as_texts)

    def tables(self, query: str, rows: int) -> Iterator[pa.Table]:
        """Streams the result, in tables of at most so many rows."""
        for batch in self._connection.sql(query).to_arrow_reader(rows):
            yield _converted(pa.table(batch), with_bytes_as_texts)


@contextlib.contextmanager
def database() -> Iterator[Database]:
    with tempfile.TemporaryDirectory() as scratch:
        settings: dict[str, str | bool | int | float | list[str]] = {
            "threads": 1,  # the engine runs several parts at once
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": scratch,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield Database(connection)


def _converted(table: pa.Table, convert: Callable[[pa.Array], pa.Array]) -> pa.Table:
    return pa.table({name: convert(table[name].combine_chunks()) for name in table.column_names})
