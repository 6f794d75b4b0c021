"""Work on files on Ray gives what it gives in one process."""

import os
import time

import pytest
import ray
from hypothesis import Phase, given, settings

from ctrdist import api
from ctrdist.config.job import Resources
from ctrdist.errors import JobError
from ctrdist.launch.on_ray import capacity, preflight
from ctrdist.launch.on_ray.cluster import connected
from ctrdist.launch.on_ray.shuffle import shuffle_on_ray
from ctrdist.launch.on_ray.spread import spread
from ctrdist.prepare.preparation import Preparation
from tests.jobs import make_job, make_rows, write_csv
from tests.prepare.test_joining import LOGS, assert_equals_the_double_loop

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    with connected(Resources()) as cluster:
        yield cluster


def test_prepare(cluster, tmp_path):
    here = Preparation(make_job(tmp_path, run="here")).run()
    there = Preparation(make_job(tmp_path, run="there")).run(spread)
    assert (there.fingerprint, there.fields) == (here.fingerprint, here.fields)


@settings(max_examples=2, phases=[Phase.generate])
@given(events=LOGS)
def test_joins_and_histories_equal_a_double_loop(cluster, events):
    assert_equals_the_double_loop(events, 1500, spread, shuffle_on_ray)


def test_cutting_waits_for_the_work_and_outlives_its_process(cluster, tmp_path):
    def cut(count):
        for number in range(count):
            if number == 15 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            (tmp_path / f"cut-{number}").touch()
            yield number

    results = spread([40], cut, lambda number: number)
    first = next(results)
    time.sleep(1)  # a cutter that didn't wait would make all its pieces now
    assert len(list(tmp_path.glob("cut-*"))) <= 2 * ray.cluster_resources()["CPU"] + 3
    assert sorted([first, *results]) == list(range(40))


def test_a_bad_row_comes_back_as_one_plain_message(cluster, tmp_path):
    write_csv(tmp_path / "train.csv", [make_rows(1)[0] | {"label": "maybe"}])
    with pytest.raises(JobError, match=r"^\S+train.csv, line 2, column 'label': [^\n]+$"):
        Preparation(make_job(tmp_path)).run(spread)


def test_predict(cluster, trained, tmp_path):
    inputs = [trained / "valid.csv", trained / "train.csv"]
    for name, address in (("here", None), ("there", "local")):
        api.predict(trained / "bundle", inputs, tmp_path / f"{name}.csv", ["user"], address=address)
    assert (tmp_path / "here.csv").read_text() == (tmp_path / "there.csv").read_text()


def test_resources_that_can_never_be_had_are_refused(cluster, tmp_path):
    with pytest.raises(JobError, match=r"needs 999 workers with 1 CPU .* can hold at most"):
        capacity.needs_of(make_job(tmp_path, {"resources.workers": 999}), cluster)


def test_a_file_that_a_node_cannot_read_is_named(cluster, tmp_path):
    preflight.check_nodes(job := make_job(tmp_path), [f"{tmp_path}/train.csv"], None, print)
    with pytest.raises(JobError, match=r"the node \S+ can't read \S+gone.csv"):
        preflight.check_nodes(job, [f"{tmp_path}/gone.csv"], None, print)
