"""The steps of joining, in their order. Each leaves receipts, so a killed run goes on."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ctrdist import storage
from ctrdist.base.console import progress_bar
from ctrdist.errors import JobError
from ctrdist.features.moments import check_one_unit
from ctrdist.features.sources import CARRIED
from ctrdist.formats.files import Piece
from ctrdist.prepare.encoded import JoiningTotals
from ctrdist.prepare.engine import Engine
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.growth import Earlier
from ctrdist.prepare.joining import staging, steps
from ctrdist.prepare.joining.catalogue import CatalogueSources, catalogue_spec, gather_catalogue
from ctrdist.prepare.joining.histories import build_history
from ctrdist.prepare.joining.joined import JoinedRange, log_ranges
from ctrdist.prepare.joining.parts import Partitioned, PartOf, Shuffle, Workspace, by_key, count_for
from ctrdist.prepare.joining.plan import JoinPlan
from ctrdist.prepare.joining.staging import StagedPiece
from ctrdist.prepare.joining.steps import PartResult, PartTask
from ctrdist.prepare.passes import (
    Files,
    PieceGroup,
    Receipt,
    file_groups,
    raw_groups,
    run_pass,
    source_of,
)
from ctrdist.side.files import SideFolder, StoredSide
from ctrdist.side.table import SideSpec

_MOST_MOVED = 0.1
"""The share of the rows that may change their split, to stay with their groups."""


class JoinedLog(NamedTuple):
    groups: list[PieceGroup]
    totals: JoiningTotals


class _Staged(NamedTuple):
    rows: Partitioned
    pieces: list[StagedPiece]

    @property
    def latest(self) -> dict[str, float | None]:
        return {uri: time for piece in self.pieces for uri, time in piece.latest.items()}

    @property
    def newest(self) -> float | None:
        return max((time for piece in self.pieces for time in piece.latest.values()), default=None)

    @property
    def new_pieces(self) -> list[StagedPiece]:
        return [piece for piece in self.pieces if source_of(piece.name) != CARRIED]

    @property
    def new_rows(self) -> int:
        return sum(file.rows for piece in self.new_pieces for file in piece.files)

    def examples(self, key: str) -> str:
        values = next(filter(None, (piece.examples.get(key) for piece in self.new_pieces)), [])
        return ", ".join(map(repr, values)) or "none"


class Joining:
    """Also writes the folder's `side/`."""

    def __init__(self, plan: JoinPlan, folder: PreparedFolder, engine: Engine, shuffle: Shuffle):
        self._plan = plan
        self._folder = folder
        self._side = SideFolder(folder.side)
        self._space = Workspace(f"{folder.work}/joining")
        self._engine = engine
        self._shuffle = shuffle

    def run(self, files: Files, earlier: Earlier | None) -> JoinedLog:
        plan, data = self._plan, self._plan.job.data
        work = functools.partial(staging.stage_log, plan, self._folder, self._space)
        log = self._staged(staging.LOG_FOLDER, raw_groups(plan.job, files), work)
        bad = [piece for piece in log.pieces if piece.bad_rows]
        totals = JoiningTotals(
            bad_rows=sum(piece.bad_rows for piece in bad),
            bad_lists=[piece.bad_list for piece in bad],
            absent={name: uri for piece in log.pieces[::-1] for name, uri in piece.absent.items()},
            unmatched={},
        )
        if not log.rows.files:
            return JoinedLog([], totals)
        check_one_unit(log.latest)

        rows = log.rows
        specs = []
        for number, side in enumerate(plan.sides):
            rows, spec, totals.unmatched[side.key] = self._with_side(number, rows, log)
            specs.append(spec)
        if data.split.last_of:
            rows = self._keyed("last_of", rows, plan.keys[data.split.last_of])
            rows, _ = self._step("last_of", rows, functools.partial(steps.hold_out_newest, plan))
        if data.group:
            rows = self._in_groups(rows)
        catalogues = []
        if plan.job.retrieval:
            rows, catalogue = self._with_catalogue(rows, specs, earlier)
            catalogues.append(catalogue)
        for number in range(len(plan.histories)):
            rows, spec = self._with_history(number, rows, log, earlier)
            specs.append(spec)
        self._side.write_specs([*specs, *catalogues])
        return JoinedLog(self._in_order(rows), totals)

    def _with_side(
        self, number: int, rows: Partitioned, log: _Staged
    ) -> tuple[Partitioned, SideSpec, int]:
        """Also gives the table's spec, and the number of events that it has no row for."""
        side = self._plan.sides[number]
        name = staging.side_folder(number)
        groups = file_groups(name, side.files, side.data, staging.columns_read(side))
        stage = functools.partial(staging.stage_side, self._plan, self._space, number)
        staged = self._staged(name, groups, stage)
        if not staged.rows.files:
            raise JobError(f"data.join: {side.files[0].uri} has no row with a {side.key!r}")
        check_one_unit(log.latest | staged.latest)
        sort = functools.partial(steps.sort_side, self._plan, self._side, number)
        _, parts = self._step(f"{name}-sorted", self._keyed(name, staged.rows, "key"), sort)
        spec = SideSpec(
            key=side.key,
            columns=side.columns,
            max_length=None,
            latest=staged.newest,
            checksums=[part.checksum for part in parts],
        )
        if len(parts) > 1:
            rows = self._keyed(f"join{number}", rows, self._plan.keys[side.key], len(parts))
        join = functools.partial(steps.join_side, self._plan, self._side, number, spec)
        rows, parts = self._step(f"join{number}", rows, join)
        unmatched = sum(part.counted for part in parts)
        if unmatched == log.new_rows:
            advice = "write both alike"
            if side.time:
                advice = (
                    f"if those match, date its rows before the events, or drop its {side.time!r}"
                )
            raise JobError(
                f"data.join: no event has {'an earlier' if side.time else 'a'} row in "
                f"{side.files[0].uri}. The log's {side.key!r} are {log.examples(side.key)} and so "
                f"on, and the table's {staged.examples(side.key)}; {advice}"
            )
        return rows, spec, unmatched

    def _in_groups(self, rows: Partitioned) -> Partitioned:
        gather = functools.partial(steps.gather_groups, self._plan)
        rows, parts = self._step("groups", self._keyed("groups", rows, "grouping"), gather)
        moved = sum(part.counted for part in parts) / sum(file.rows for file in rows.files)
        if moved > _MOST_MOVED:
            raise JobError(
                f"data.group: the groups of {self._plan.job.data.group!r} reach across data.split, "
                f"so that {moved:.0%} of the rows would have to move to a later split; name the "
                "column of a request, or split by `last_of`"
            )
        return rows

    def _with_history(
        self, number: int, rows: Partitioned, log: _Staged, earlier: Earlier | None
    ) -> tuple[Partitioned, SideSpec]:
        history = self._plan.histories[number]
        spec = SideSpec(
            key=history.by,
            columns=[field.column for field in history.fields],
            max_length=history.max_length,
            latest=log.newest,
            checksums=[],
        )
        carried = _carried(earlier, spec)
        if carried:
            check_one_unit(log.latest | {"the earlier run's log": carried.spec.latest})
            times = [time for time in (spec.latest, carried.spec.latest) if time is not None]
            spec.latest = max(times, default=None)
        name = f"history{number}"
        rows = self._keyed(name, rows, self._plan.keys[history.by], _parts_for(carried))
        build = functools.partial(build_history, self._plan, self._side, number, carried)
        rows, parts = self._step(name, rows, build)
        spec.checksums = [part.checksum for part in parts]
        return rows, spec

    def _with_catalogue(
        self, rows: Partitioned, sides: Sequence[SideSpec], earlier: Earlier | None
    ) -> tuple[Partitioned, SideSpec]:
        spec = catalogue_spec(self._plan)
        tables = (StoredSide(self._side, i, side) for i, side in enumerate(sides))
        of_items = next((table for table in tables if table.spec.key == spec.key), None)
        sources = CatalogueSources(of_items, _carried(earlier, spec))
        fewest = max(map(_parts_for, sources))
        rows = self._keyed("catalogue", rows, self._plan.keys[spec.key], fewest)
        number = len(sides) + len(self._plan.histories)
        gather = functools.partial(gather_catalogue, self._plan, self._side, number, sources)
        rows, parts = self._step("catalogue", rows, gather)
        spec.checksums = [part.checksum for part in parts]
        return rows, spec

    def _in_order(self, rows: Partitioned) -> list[PieceGroup]:
        ranges = log_ranges(rows)
        rows = self._shuffled("joined", rows, ranges.part_of, len(ranges.starts), None)
        return [
            JoinedRange(ranges.source(part), part, self._space, files, self._plan.columns)
            for part, files in enumerate(rows.by_part())
            if files
        ]

    def _staged(
        self, name: str, groups: Sequence[PieceGroup], work: Callable[[Piece], Receipt]
    ) -> _Staged:
        """Each file is a part of its own."""
        receipts = run_pass(f"reading {name}", self._folder.uri, groups, work, self._engine)
        pieces = sorted(map(StagedPiece.model_validate, receipts), key=lambda piece: piece.name)
        files = [file for piece in pieces for file in piece.files]
        for part, file in enumerate(files):
            file.part = part
        return _Staged(Partitioned(folder=name, files=files, count=len(files)), pieces)

    def _keyed(self, name: str, rows: Partitioned, key: str, fewest: int = 1) -> Partitioned:
        """The rows in at least `fewest` parts, each of which has a range of this column's keys."""
        count = max(count_for(rows.size), fewest)
        if rows.key == key and rows.count >= count:
            return rows
        if count == 1:
            files = [file.model_copy(update={"part": 0}) for file in rows.files]
            return Partitioned(folder=rows.folder, files=files, count=1, key=key)
        return self._shuffled(f"{name}-keyed", rows, by_key(key, count), count, key)

    def _shuffled(
        self, name: str, rows: Partitioned, part_of: PartOf, count: int, key: str | None
    ) -> Partitioned:
        def shuffled() -> Partitioned:
            files = self._shuffle(self._space, rows.files, part_of, name)
            return Partitioned(folder=name, files=files, count=count, key=key)

        result = self._space.once(name, Partitioned, shuffled)
        storage.remove(f"{self._space.uri}/{rows.folder}")
        return result

    def _step(
        self, name: str, rows: Partitioned, work: Callable[[PartTask], PartResult]
    ) -> tuple[Partitioned, list[PartResult]]:
        """The rows stay in their parts. Also gives each part's result."""
        tasks = [
            PartTask(self._space, name, part, rows.count, files, rows.files[0])
            for part, files in enumerate(rows.by_part())
        ]
        results = {}
        with progress_bar(desc=name, total=len(tasks), unit="part", delay=2) as bar:
            for part, result in self._engine(tasks, _alone, functools.partial(_once, work)):
                results[part] = result
                bar.update()
        storage.remove(f"{self._space.uri}/{rows.folder}")
        in_order = [results[part] for part in range(rows.count)]
        files = [file for result in in_order for file in result.files]
        return Partitioned(folder=name, files=files, count=rows.count, key=rows.key), in_order


def _carried(earlier: Earlier | None, spec: SideSpec) -> StoredSide | None:
    """What the run before an update kept of this history or catalogue."""
    for number, earlier_spec in enumerate(earlier.side_specs if earlier else ()):
        if earlier and earlier.side and earlier_spec.is_like(spec):
            return StoredSide(earlier.side, number, earlier_spec)
    return None


def _parts_for(table: StoredSide | None) -> int:
    return count_for(table.folder.size(table.number)) if table else 1


def _alone(task: PartTask) -> list[PartTask]:
    return [task]


def _once(work: Callable[[PartTask], PartResult], task: PartTask) -> tuple[int, PartResult]:
    name = f"{task.folder}/{task.part}"
    return task.part, task.space.once(name, PartResult, lambda: work(task))
