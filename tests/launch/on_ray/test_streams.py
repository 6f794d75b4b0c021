"""Batches as Ray Data carries them."""

import weakref

import numpy as np
import pytest
from torch.utils._pytree import tree_flatten

from ctrdist.launch.on_ray import streams
from ctrdist.loading.requests import RoutedBatch, routed_round
from tests.jobs import launch_of, make_job, routes_of
from tests.rankers import ranker_job


def without_numbers(folder):
    return make_job(folder, {"features": {"user": {}}}, rows=33)


@pytest.mark.parametrize("make", [ranker_job, without_numbers])
def test_a_block_gives_back_its_batches_also_empty_ones(tmp_path, make):
    launch = launch_of(job := make(tmp_path))
    reading = launch.reading(2, 3, range(launch.steps))
    batches = routed_round(reading, routes_of(job, launch.layout, 3, rank=2), 0)
    arrays, structure = tree_flatten(streams._as_batches(streams._as_block(batches)))
    expected_arrays, expected_structure = tree_flatten(batches)
    assert structure == expected_structure
    for array, expected in zip(arrays, expected_arrays, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)


def test_making_a_block_leaks_no_array():
    labels = np.zeros((3, 1), "f")
    alive = weakref.ref(labels)
    streams._as_block([RoutedBatch((), labels, labels, None, ())])
    del labels
    assert alive() is None
