"""The shuffle for a cluster: Ray Data sorts the rows by their part, and spills what doesn't fit."""

from collections.abc import Sequence

import pyarrow as pa
import ray

from ctrdist.launch.on_ray.spread import own_errors
from ctrdist.launch.on_ray.streams import numbered_blocks
from ctrdist.prepare.joining.parts import PART, PartOf, RowFile, Workspace


def shuffle_on_ray(
    space: Workspace, files: Sequence[RowFile], part_of: PartOf, folder: str
) -> list[RowFile]:
    names = [file.model_copy(update={"marks": []}) for file in files]

    def read(block: pa.Table) -> pa.Table:
        return space.read_with_parts(names[block["number"][0].as_py()], part_of)

    def write(rows: pa.Table) -> pa.Table:
        written = space.write_parts(folder, rows) if len(rows) else []
        return pa.table({"file": pa.array([f.model_dump_json() for f in written], pa.string())})

    whole_blocks = {"batch_size": None, "batch_format": "pyarrow"}
    rows: ray.data.Dataset = numbered_blocks(range(len(files))).map_batches(read, **whole_blocks)
    with own_errors():
        results = rows.sort(PART).map_batches(write, **whole_blocks).take_all()
    return [RowFile.model_validate_json(result["file"]) for result in results]
