import pytest

from ctrdist.launch import trials
from tests.jobs import make_job

TUNE = {"trials": 3, "space": {"train.lr": {"log_uniform": [0.001, 0.1]}}}


@pytest.mark.parametrize(
    ("metric", "best_first"),
    [("auc", [(2, 0.7), (1, -0.2), (0, None)]), ("logloss", [(1, -0.4), (2, 0.6), (0, None)])],
)
def test_trials_are_ranked_in_the_direction_of_the_metric_and_keep_its_sign(
    tmp_path, metric, best_first
):
    job = make_job(tmp_path, {"tune": TUNE, "validation.metric": metric})
    for number, validations in enumerate([[None], [-0.4, -0.2], [0.7, None, 0.6]]):
        trials.write_record(job, number, validations, "finished")
    assert [(trial["trial"], trial[metric]) for trial in trials.conclude(job)] == best_first
