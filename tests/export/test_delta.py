import shutil

import numpy as np
import pytest

from ctrdist import Predictor, api
from ctrdist.export import write
from tests.daily.test_update import CROSS, contents, day
from tests.jobs import make_job


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Three runs. Each update changes 1% of 30,000 rows, and the second also adds a table."""
    folder = tmp_path_factory.mktemp("days")
    users = [f"u{i}" for i in range(30_000)]
    changes = {"data.train": day(folder, 0, users), "train.batch_size": 4096, "data.valid": None}
    api.train(make_job(folder, CROSS | changes, run="run_0"))
    some = [*users[::200], *(f"new{i}" for i in range(150))]
    api.update(folder / "run_0", day(folder, 1, some), folder / "run_1")
    added = "features.hint={}", "features.user.expire_after=1"
    api.update(folder / "run_1", day(folder, 2, ["u0", "newer"]), folder / "run_2", *added)
    return folder


def files_in(folder):
    return {path.name: content for path, content in contents(folder).items()}


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
def test_patched_bundles_are_the_full_exports(days, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(write, "TABLE_FILE_BYTES", 28 * 15_010)  # the update begins a third shard
    api.export(days / "run_0", tmp_path / "full_0", dtype)
    shutil.copytree(tmp_path / "full_0", tmp_path / "patched_0")
    for n in (1, 2):
        delta, patched, full = (tmp_path / f"{kind}_{n}" for kind in ("delta", "patched", "full"))
        api.export(days / f"run_{n}", full, dtype)
        api.export(days / f"run_{n}", delta, since=tmp_path / f"full_{n - 1}")
        api.patch(tmp_path / f"patched_{n - 1}", delta, patched)
        ours, theirs = files_in(patched), files_in(full)
        assert ours.pop("bundle.json") and theirs.pop("bundle.json") and ours == theirs
        rows = days / f"day_{n}.csv"
        assert np.array_equal(Predictor(patched).predict(rows), Predictor(full).predict(rows))
    delta, full = files_in(tmp_path / "delta_1"), files_in(tmp_path / "full_1")
    tables = sum(len(content) for name, content in full.items() if name.startswith("table"))
    changes = (c for name, c in delta.items() if name not in ("head.safetensors", "delta.json"))
    assert sum(map(len, changes)) <= 0.03 * tables


def test_the_wrong_base_and_damage_are_refused(days, tmp_path, command):
    for n in (0, 1):
        api.export(days / f"run_{n}", tmp_path / f"full_{n}")
    delta, base, out = tmp_path / "delta", tmp_path / "full_1", tmp_path / "out"
    assert command("export", days / "run_2", delta, "--since", base)[0] == 0

    def refusal(*arguments):
        status, printed = command(*arguments)
        assert status == 2 and not out.exists()
        return printed

    assert "applies to another bundle" in refusal("patch", tmp_path / "full_0", delta, out)
    assert "among the inputs" in refusal("patch", base, delta, base, "--overwrite")
    assert "is no delta" in refusal("patch", base, base, out)
    assert "is no delta" in refusal("export", days / "run_2", base, "--since", base, "--overwrite")
    assert "is a delta" in refusal("predict", delta, days / "day_1.csv", tmp_path / "scores.csv")
    assert "in fp32" in refusal("export", days / "run_2", out, "--since", base, "--dtype", "int8")
    (file := delta / "encoder.safetensors").write_bytes(file.read_bytes()[:-1] + b"?")
    assert "is damaged" in refusal("patch", base, delta, out)


def test_a_delta_between_unrelated_models_in_a_store_still_patches(days, trained, far_store):
    api.export(trained / "run", "s3://far/base")
    api.export(days / "run_2", "s3://far/delta", since="s3://far/base")
    api.patch("s3://far/base", "s3://far/delta", "s3://far/new")
    found, expected = (
        api.evaluate(m, days / "day_1.csv") for m in ("s3://far/new", days / "run_2")
    )
    assert found == expected
