import pytest

from ctrdist import storage
from ctrdist.config.load import load_job
from ctrdist.launch import trials
from tests.jobs import job_file, make_job
from tests.launch.on_ray.commands import Command

SPACE = {"train.lr": {"log_uniform": [0.01, 0.03]}, "tables.lr": {"choice": [0.05, 0.1]}}


@pytest.mark.ray
def test_a_search_outlives_a_kill_and_beats_a_poor_start(tmp_path):
    """With this seed, trial 1 draws the good rates and trial 2 the poor ones."""
    space = {"train.lr": {"choice": [1e-7, 0.02]}, "tables.lr": {"choice": [1e-7, 0.05]}}
    changes = {"train": {"lr": 1e-6, "epochs": 25, "batch_size": 32}, "tables.lr": 1e-6}
    changes |= {"tune": {"space": space, "trials": 3, "seed": 7}, "data.split.test": 0.1}
    changes |= {"resources.device": "cpu", "log.every_steps": 100}
    path = job_file(job := make_job(tmp_path, changes, rows=1000), tmp_path / "job.yaml")
    with Command("tune", path) as first:
        first.until(lambda: trials.record(job, 0))
        first.process.kill()
        assert first.left_behind() == []
    start = storage.find(f"{job.run_dir}/trials/0/result.json")
    with Command("tune", path) as second:
        assert second.end() == 0
    assert storage.find(f"{job.run_dir}/trials/0/result.json") == start
    assert storage.read_json(start[0].uri)["test"] is None
    poor, best, last = sorted(trials.conclude(job), key=lambda trial: trial["trial"])
    assert best["auc"] > poor["auc"] + 0.1
    assert (best["ended"], last["ended"]) == ("finished", "stopped early")
    chosen = load_job(f"{job.run_dir}/best.yaml")
    assert (chosen.train.lr, chosen.tables.lr) == tuple(best["values"].values())
    assert len(storage.children(f"{job.run_dir}/prepared")) == 1


def test_a_trial_never_gets_the_test_files_and_a_wrong_space_is_refused(tmp_path, command):
    job = make_job(tmp_path, {"tune": {"space": SPACE}, "data.test": "unread.csv"})
    assert trials.trial_job(job, 1).data.test is None
    assert len({trials.trial_job(job, number).train.lr for number in range(8)}) == 8
    wrong = make_job(tmp_path, {"tune": {"space": {"train.rate": {"choice": [1]}}}})
    status, said = command("tune", job_file(wrong, tmp_path / "job.yaml"))
    assert status == 2 and "unknown key 'train.rate'" in said
