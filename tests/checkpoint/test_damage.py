import contextlib
import errno
import json
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist

from ctrdist import storage
from ctrdist.checkpoint.stored import committed
from ctrdist.errors import Damaged, JobError, RunError
from tests.jobs import assert_same, make_job, notes_of, tensors_of, train

EVERY_FIVE = {"checkpoint.every_steps": 5, "data.valid": None}


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def altered(path):
    content = bytearray(path.read_bytes())
    content[40] ^= 1
    path.write_bytes(content)


@pytest.fixture
def finished(tmp_path):
    """A job whose run has checkpoints at steps 5 and 7, and lacks only its result."""
    train(job := make_job(tmp_path, EVERY_FIVE), 2)
    shutil.copytree(job.run_dir, tmp_path / "whole")
    storage.remove(f"{job.run_dir}/result.json")
    return job


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("rank-1.bin", cut),
        ("rank-0.bin", altered),
        ("rank-1.bin", Path.unlink),
        ("manifest.json", cut),
        ("manifest.json", altered),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(finished, tmp_path, file, damage):
    damage(Path(next(committed(finished.run_dir)), file))
    train(finished, 2)
    assert "step-000000007 is damaged" in notes_of(finished)
    assert "Resuming from step 5" in notes_of(finished)
    assert_same(tensors_of(finished.run_dir), tensors_of(tmp_path / "whole"))


def test_a_run_does_not_start_again_in_silence_when_all_are_damaged(finished):
    for uri in committed(finished.run_dir):
        cut(Path(uri, "rank-1.bin"))
    with pytest.raises(Damaged, match="no earlier one is left"):
        train(finished, 2)


def test_a_newer_format_is_refused_by_version(finished):
    manifest = Path(next(committed(finished.run_dir)), "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(JobError, match="format version 99"):
        train(finished, 2)


def test_loading_unpickles_nothing(finished, monkeypatch):
    import pickle

    import torch

    for module, name in (
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ):
        monkeypatch.delattr(module, name)
    assert "tables/user" in tensors_of(finished.run_dir)


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(tmp_path):
    job = make_job(tmp_path, EVERY_FIVE)

    def fill_the_disk():
        writing = storage.writing

        @contextlib.contextmanager
        def failing(uri, durable=True):
            with writing(uri, durable) as file:
                yield file
                if "step-000000007" in uri and dist.get_rank() == 1:
                    raise OSError(errno.ENOSPC, "No space left on device")

        storage.writing = failing

    with pytest.raises(RunError, match=r"saving failed: .*No space left on device"):
        train(job, 2, before=fill_the_disk)
    assert [uri[-1] for uri in committed(job.run_dir)] == ["5"]
    assert train(job, 2)["rows_trained"] == 200
