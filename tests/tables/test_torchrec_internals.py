"""Each private API still does what `torchrec_internals` expects of it."""

import re
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import comm, embeddingbag

from ctrdist.loading.batch import read_ahead
from ctrdist.tables import torchrec_internals
from ctrdist.train import runtime
from ctrdist.train.feed import feed
from ctrdist.train.step import Trainer
from tests.jobs import launch_of, make_job
from tests.ranks import TWO, device, on_ranks


def test_the_private_apis_are_where_they_were(tmp_path):
    changes = {"tables": {"replicate_up_to": 12, "sharding": "table_row_wise"}}
    launch = launch_of(job := make_job(tmp_path, changes | {"resources.timeout_seconds": 1234}))

    def check():
        trainer = Trainer(job, launch.layout, device(), gpu_bytes=8 * 10**9)
        (collection,) = trainer.tables.collections
        assert embeddingbag.DistributedDataParallel is DistributedDataParallel
        assert not any(
            isinstance(lookup, DistributedDataParallel) for lookup in collection._lookups
        )
        assert comm._INTRA_PG.size() == TWO
        for group in (comm._INTRA_PG, comm._CROSS_PG):
            assert group._get_backend(device()).options._timeout == timedelta(seconds=1294)
        for shard in trainer.tables.plan.by_name["t0"].sharding_spec.shards:
            assert shard.placement.device().type == device().type
        assert torchrec_internals.output_widths(collection) == {f"f{i}": 8 for i in range(4)}
        fused, dense = sorted(torchrec_internals.kernels_of(collection), key=lambda k: not k.fused)
        assert [(t.name, t.shape, t.row) for t in fused.tables] == [
            ("t0", (14, 8), 7 * dist.get_rank()),
            ("t1", (23, 8), 12 * dist.get_rank()),
        ]
        assert (fused.lookups, dense.lookups) == ([0, 1], [2, 3])
        fused.set_step(41)
        reading = launch.reading(dist.get_rank(), TWO, range(1))
        (batch,) = feed(read_ahead(reading), trainer.tables, trainer.clock)
        (context,), (features,) = batch.ids.contexts, batch.ids.features
        collection.compute_and_output_dist(context, features).wait().values().sum().backward()
        assert fused.module.iter.item() == fused.module.iter_cpu.item() == 42
        assert dense.take_gradient().shape == ((4 + 11) * 8,) and dense.take_gradient() is None

    on_ranks(TWO, check)


def test_the_file_names_every_supported_version():
    for torch_version, (_, torchrec) in runtime.SUPPORTED.items():
        assert torch_version in torchrec_internals.__doc__
        assert torchrec.removesuffix(".0") in torchrec_internals.__doc__


def test_no_other_file_of_train_or_tables_uses_a_private_attribute():
    private = r"(\w+)(?:\.[a-z]\w*)*\._(?!replace|fields)[a-zA-Z]"  # those two are a named tuple's
    package = Path(torchrec_internals.__file__).parents[1]
    for path in [*package.glob("train/*.py"), *package.glob("tables/*.py")]:
        owners = set(re.findall(private, path.read_text()))
        assert path.stem == "torchrec_internals" or owners <= {"self", "torch"}, path
