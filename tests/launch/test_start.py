"""Starting from another run: a warm start, or FNN from its FM."""

import pytest

from ctrdist.errors import JobError
from ctrdist.launch.start import start_from_another_run
from ctrdist.train.step import Trainer
from tests.jobs import launch_of, logged, make_job, make_rows, tensors_of, train, write_csv
from tests.ranks import TWO, device, on_ranks


@pytest.fixture
def fnn(tmp_path):
    train(fm := make_job(tmp_path, {"model.name": "fm"}, run="fm"))
    return {"model.name": "fnn", "model.init_from": fm.run_dir}


def test_fnn_starts_with_the_tables_of_its_fm(tmp_path, fnn):
    launch = launch_of(job := make_job(tmp_path, fnn | {"tables.sharding": "row_wise"}))
    fm = tensors_of(tmp_path / "fm")

    def compare():
        trainer = Trainer(job, launch.layout, device())
        start_from_another_run(job, trainer.state(), print)
        shards = [s for s in trainer.state() if s.name.startswith(("tables/", "network/numeric"))]
        return {s.name: s.tensor.cpu().equal(fm[s.name][s.row :][: len(s.tensor)]) for s in shards}

    for equal in on_ranks(TWO, compare):
        assert len(equal) == 5 and all(equal.values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.dim": 5}, "have the width 7, and this model's 6"),
        ({"features.user.min_count": 2}, "another encoder: features.user.min_count"),
    ],
)
def test_an_fm_of_another_width_or_encoder_is_refused(tmp_path, fnn, changes, message):
    with pytest.raises(JobError, match=message):
        launch_of(make_job(tmp_path, fnn | changes))


def test_a_warm_start_keeps_the_weights_and_the_encoder(trained, tmp_path):
    rows = make_rows(200, seed=5)
    rows[0]["user"] = "new"
    write_csv(tmp_path / "train.csv", rows)
    cross = {"features.user_age": {"kind": "cross", "columns": ["user", "age"], "hash_size": 50}}
    warm = make_job(tmp_path, cross | {"train.warm_start": str(trained / "run")}, run="warm")
    assert (
        train(warm, TWO)["rows_trained"] == train(cold := make_job(tmp_path, cross))["rows_trained"]
    )
    assert logged(warm)[0]["loss"] < logged(cold)[0]["loss"] - 0.05
    assert launch_of(warm).layout.tables["user"] == launch_of(cold).layout.tables["user"] - 1
    with pytest.raises(JobError, match=r"model.dim was 6 and is now 2"):
        launch_of(
            make_job(tmp_path, cross | {"train.warm_start": warm.run_dir, "model.dim": 2}, run="x")
        )
