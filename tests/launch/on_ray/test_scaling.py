"""Jobs on a cluster that starts with no worker, with their files in a far store."""

import re
import subprocess
import sys

import pytest

from ctrdist import api, storage
from ctrdist.checkpoint.stored import committed
from tests.jobs import assert_same, job_file, logged, make_job, tensors_of, train
from tests.launch.on_ray.commands import Command
from tests.launch.on_ray.empty_cluster import EmptyCluster

pytestmark = pytest.mark.ray


def client_of(cluster, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)


def test_a_submitted_job_gets_nodes_and_outlives_an_outage_and_a_node(
    far_store, tmp_path, monkeypatch, command
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")  # so that the outage outlasts the retries
    changes = {"model.head": "tests.launch.on_ray.faulty_heads:Slow", "checkpoint.every_steps": 25}
    changes |= {"resources.workers": 2, "train.shuffle_rows": 512}
    unbroken = make_job(tmp_path, changes, rows=32 * 200)
    far = {"run_dir": "s3://far/run"}
    for split in ("train", "valid"):
        far[f"data.{split}"] = f"s3://far/{split}.csv"
        storage.write(far[f"data.{split}"], (tmp_path / f"{split}.csv").read_bytes())
    path = job_file(job := make_job(tmp_path, changes | far), tmp_path / "job.yaml")

    def saved(step):
        return lambda: any(int(uri[-9:]) >= step for uri in committed(f"{far_store.bucket}/run"))

    with EmptyCluster() as cluster:
        client_of(cluster, monkeypatch)
        status, said = command(
            "submit", path, "--address", cluster.dashboard, "resources.workers=3"
        )
        assert status == 2 and "can hold at most 2" in said and not cluster.worker_nodes()
        with Command("submit", path, "--address", cluster.dashboard) as submitted:
            submitted.until(saved(25))
            far_store.go_down(600)
            submitted.until(lambda: "Restarting (1 " in submitted.said)
            far_store.go_down(0)
            submitted.until(saved(100))
            cluster.lose_a_training_node()
            assert submitted.end() == 0
    assert "Waiting for nodes: the job needs 2 workers" in submitted.said
    assert "Restarting (2 " in submitted.said and "other jobs" not in submitted.said
    assert "_QueueActor" not in submitted.said
    assert not re.search("Reporting training result|TBE=|No available node types", submitted.said)
    assert [line["rows"] for line in logged(job)] == list(range(32, 32 * 200 + 1, 32))
    train(unbroken, 2)
    assert_same(tensors_of(job.run_dir), tensors_of(unbroken.run_dir))
    api.export(job.run_dir, "s3://far/bundle")
    assert api.predict("s3://far/bundle", "s3://far/valid.csv", tmp_path / "scores.csv") == 101


SPREAD = """
import os, sys, time
import numpy as np
import ray
from ctrdist.launch.on_ray.spread import spread

def cut(item):
    yield from [(item, ray.get_runtime_context().get_node_id())] * 3

vocabulary = np.arange(10**6)

def work(piece):
    time.sleep(1)
    return *piece, ray.get_runtime_context().get_node_id(), vocabulary.flags.writeable

ray.init(sys.argv[1])
items, cutters, workers, copied = zip(*spread(range(20), cut, work))
assert sorted(items) == sorted(3 * list(range(20)))
assert len(set(cutters)) == len(set(workers)) == 2, (cutters, workers)
assert ray.get_runtime_context().get_node_id() not in {*cutters, *workers}
assert not any(copied)  # it is mapped from the node's object store
"""


def test_both_stages_of_preparing_use_the_nodes_that_come_later(monkeypatch):
    with EmptyCluster(cpus=2) as cluster:
        client_of(cluster, monkeypatch)
        subprocess.run([sys.executable, "-c", SPREAD, cluster.address], check=True, timeout=300)


READERS = """
import sys
import ray
from ctrdist.config.load import load_job
from ctrdist.launch.on_ray.capacity import needs_of
from ctrdist.launch.on_ray.cluster import Cluster
from ctrdist.launch.on_ray.streams import reader_placement, stream
from tests.jobs import launch_of, routes_of

ray.init(sys.argv[1])
launch = launch_of(job := load_job(sys.argv[2]))
needs = needs_of(job, Cluster(embedded=False))
assert needs.device == "cuda" and not needs.has_nodes()

@ray.remote(num_cpus=needs.per_worker["CPU"], num_gpus=needs.per_worker["GPU"])
class Rank:
    def first_batch_from_a_reader(self, reading, routes):
        self.batches = stream(reading, routes, 2, reader_placement(6))  # and its readers stay
        for _ in reading.read(0):
            next(self.batches)
        return len(next(self.batches).labels)

ranks = [Rank.remote() for _ in range(2)]
readings = [launch.reading(n, 2, range(1000)) for n in range(2)]
routes = routes_of(job, launch.layout, 2)
asked = [r.first_batch_from_a_reader.remote(own, routes) for r, own in zip(ranks, readings)]
assert ray.get(asked) == [16, 16]
"""


def test_no_rank_starves_on_a_node_with_two_gpus_and_three_cpus(tmp_path, monkeypatch):
    job = make_job(tmp_path, {"resources.workers": 2, "train.shuffle_rows": 1}, rows=3200)
    with EmptyCluster(cpus=3, nodes=1, gpus=2) as cluster:
        client_of(cluster, monkeypatch)
        arguments = [cluster.address, job_file(job, tmp_path / "job.yaml")]
        subprocess.run([sys.executable, "-c", READERS, *arguments], check=True, timeout=300)
