"""The first step: checks the rows of the log and the side tables, and makes their columns uniform.

A bad cell is found here, where its file and line are still known.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from ctrdist.config.tasks import Task
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.features.cells import NO_NUMBER, distinct_texts, numbers_among
from ctrdist.features.moments import NO_TIME, moments
from ctrdist.features.sources import CARRIED
from ctrdist.formats.files import Piece
from ctrdist.formats.parse import BadRow, Raw, parse
from ctrdist.objectives.binary import NEGATIVE, POSITIVE, label_word
from ctrdist.prepare.draws import group_keys, row_keys
from ctrdist.prepare.encoding import absent_in, write_bad_rows
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.joining.parts import RowFile, Workspace
from ctrdist.prepare.joining.plan import SOURCES, JoinPlan, SideSource
from ctrdist.prepare.passes import BAD_ROW_ADVICE, Receipt, examples_in, source_of
from ctrdist.prepare.row_notes import TEST, VALID
from ctrdist.prepare.row_sample import row_hashes
from ctrdist.side.columns import NO_KEY
from ctrdist.side.table import ALWAYS

LOG_FOLDER = "log"
SOURCE_SHIFT = 60
_FILE_SHIFT = 36
"""A row's place is its source, its file's number and its line, in the bits from the top."""
_EXAMPLES = 3


class StagedPiece(BaseModel):
    name: str
    files: list[RowFile] = []
    latest: dict[str, float] = {}
    """The newest time of each of its raw files."""
    examples: dict[str, list[str]] = {}
    """A few values of each key column, for messages."""
    bad_rows: int = 0
    absent: dict[str, str] = {}

    @property
    def bad_list(self) -> str:
        return f"staged-{self.name}"

    def note(self, raw: Raw, times: np.ndarray | None, keys: dict[str, np.ndarray]) -> None:
        if times is not None and raw.good.any():
            uri = raw.chunk.uri
            self.latest[uri] = max(float(times[raw.good].max()), self.latest.get(uri, ALWAYS))
        for column, column_keys in keys.items():
            if not self.examples.get(column):
                distinct, rows = np.unique(column_keys[:1000], return_index=True)
                rows = np.sort(rows[distinct != NO_KEY])[:_EXAMPLES]
                self.examples[column] = [raw.shown(column, row) for row in rows]


def stage_log(plan: JoinPlan, folder: PreparedFolder, space: Workspace, piece: Piece) -> Receipt:
    source = source_of(piece.name)
    staged = StagedPiece(name=piece.name, absent=absent_in(piece, plan.log_columns(source)))
    bad_rows: list[BadRow] = []
    for number, chunk in enumerate(piece.chunks):
        tables = []
        for examples, masks in examples_in(chunk, source, plan.reader.encoder):
            tables.append(_log_rows(plan, source, examples, masks, staged))
            bad_rows += sorted(examples.raw.bad)
        if bad_rows and not plan.job.data.max_bad_share:
            raise JobError(f"{bad_rows[0]}{BAD_ROW_ADVICE}")
        rows = pa.concat_tables(tables)
        if len(rows):
            staged.files.append(space.write_log(f"{LOG_FOLDER}/{piece.name}-{number}", rows, 0))
    write_bad_rows(folder, staged.bad_list, bad_rows)
    staged.bad_rows = len(bad_rows)
    return staged.model_dump()


def _log_rows(
    plan: JoinPlan,
    source: str,
    examples: Examples,
    masks: dict[str, np.ndarray],
    staged: StagedPiece,
) -> pa.Table:
    job, raw = plan.job, examples.raw
    count = len(raw.lines)
    for name in plan.columns:  # some are read only of the training rows
        raw.columns.setdefault(name, pa.nulls(count))
    columns = {staged: plan.reader.uniform(raw, name) for name, staged in plan.columns.items()}
    keys = {name: plan.reader.keys(raw, name) for name in plan.keys}
    columns |= {plan.keys[name]: column_keys for name, column_keys in keys.items()}
    for number, history in enumerate(plan.histories):
        # The events of carried rows are in the carried histories.
        is_event = _flags(examples, history.where, job.all_tasks) & (source != CARRIED)
        columns[f"w{number}"] = is_event

    times = None
    if job.data.time and source == CARRIED:  # an update may be the first to read the times
        columns["time"] = np.nan_to_num(moments(cells.cells(raw, job.data.time)), nan=ALWAYS)
    elif job.data.time:
        columns["time"] = times = _times(raw, job.data.time)
    else:
        columns["time"] = np.zeros(count)
    source_number = SOURCES.index(source)
    first_place = (source_number << SOURCE_SHIFT) + (raw.chunk.file_number << _FILE_SHIFT)
    columns["row"] = columns["first"] = first_place + raw.lines.astype(np.int64)
    columns["source"] = np.full(count, source_number, np.int8)
    splits = np.zeros(count, np.int8)
    if source == "train":
        splits[masks.get("valid", [])] = VALID
        splits[masks.get("test", [])] = TEST
    columns["split"] = splits
    columns["draw"] = row_keys(raw, job.data.split.seed)
    columns["grouping"] = group_keys(raw, job)
    columns["hash"] = row_hashes(plan.reader.encoder, examples)
    staged.note(raw, times, keys)
    return pa.table(columns).filter(raw.good)


def _times(raw: Raw, column: str) -> np.ndarray:
    times = moments(cells.cells(raw, column))
    raw.reject(~np.isfinite(times), column, NO_TIME)
    return times


def _flags(examples: Examples, where: str | None, tasks: tuple[Task, ...]) -> np.ndarray:
    """Which rows pass a history's `where`."""
    if where is None:
        return np.ones_like(examples.raw.good)
    for task, labels in zip(tasks, examples.labels, strict=True):
        if task.label == where:
            return labels > 0
    column = cells.cells(examples.raw, where)
    distinct, codes = distinct_texts(column)
    numbers = numbers_among(column.holding(distinct))
    words = np.array([label_word(text) for text in distinct.to_pylist()], object)
    is_true = np.isin(words, POSITIVE) | (numbers > 0)
    is_false = np.isin(words, [*NEGATIVE, *NO_NUMBER]) | (numbers <= 0)
    column.reject(
        ~(is_true | is_false)[codes], "is neither true, false nor a number, as `where` needs"
    )
    return is_true[codes]


def side_folder(number: int) -> str:
    return f"side{number}"


def stage_side(plan: JoinPlan, space: Workspace, number: int, piece: Piece) -> Receipt:
    """The staged columns are those of a `SideTable`, and the key's `name`."""
    side = plan.sides[number]
    staged = StagedPiece(name=piece.name)
    for chunk_number, chunk in enumerate(piece.chunks):
        raw = parse(chunk, columns_read(side), side.key)
        keys = plan.reader.keys(raw, side.key)
        raw.good &= keys != NO_KEY  # no event could find such a row
        times = _times(raw, side.time) if side.time else None
        _check_cells(plan, side, raw)
        columns = {f"c{i}": plan.reader.uniform(raw, name) for i, name in enumerate(side.columns)}
        columns["key"] = keys
        columns["time"] = np.full(len(keys), ALWAYS) if times is None else times
        columns["name"] = pc.fill_null(cells.texts(cells.cells(raw, side.key)), "")
        raw.refuse_bad_rows()
        staged.note(raw, times, {side.key: keys})
        rows = pa.table(columns).filter(raw.good)
        if len(rows):
            name = f"{side_folder(number)}/{piece.name}-{chunk_number}"
            staged.files.append(space.write(name, rows, 0))
    return staged.model_dump()


def columns_read(side: SideSource) -> list[str]:
    return list(dict.fromkeys([side.key, *side.columns, *([side.time] if side.time else [])]))


def _check_cells(plan: JoinPlan, side: SideSource, raw: Raw) -> None:
    """Reads the fields that have all their columns in the side table."""
    encoder = plan.reader.encoder
    fields = [
        field
        for field in encoder.fields
        if field.column and {*field.raw_columns, (field.beside or field).column} <= {*side.columns}
    ]
    encoder.only(fields).read(raw)
