"""A request names each distinct id once, and its sums give back every bag."""

import numpy as np
import pytest

from ctrdist.errors import JobError
from ctrdist.features.layout import layout_of
from ctrdist.loading.batch import Batch
from ctrdist.loading.requests import routed
from ctrdist.tables import stacks
from tests.jobs import make_job, routes_of

ROWS = 5000
FEATURES = {
    "item": {"hash_size": ROWS},
    "tags": {"kind": "multi", "hash_size": ROWS, "pooling": "mean"},
    "history": {"kind": "sequence", "target": "item"},
}


def request_of(folder, ids, lengths, values=None, world=3):
    job = make_job(folder, {"features": FEATURES, "tables.sharding": "row_wise"})
    nothing = np.zeros(0, "f")
    values = np.ones(len(ids), "f") if values is None else values
    labels = np.zeros(lengths.shape[1], "f")
    batch = Batch(ids.astype("i"), lengths.ravel().astype("i"), values, nothing, labels, None)
    (request,) = routed(batch, routes_of(job, layout_of(job), world)).requests
    return request


def summed(sums, rows):
    weights = np.ones(len(sums.indices)) if sums.weights is None else sums.weights
    return np.array(
        [part.sum() for part in np.split(rows[sums.indices] * weights, sums.offsets[1:-1])]
    )


@pytest.mark.parametrize("draw", ["skewed", "all distinct", "all the same"])
def test_both_directions_equal_a_loop_over_the_ids(tmp_path, draw):
    random, rows = np.random.default_rng(0), 700
    lengths = np.stack([np.ones(rows, int), *random.integers(4, size=(2, rows))])
    count = lengths.sum()
    ids = {
        "skewed": random.zipf(1.3, count) % ROWS,
        "all distinct": random.permutation(ROWS)[:count],
        "all the same": np.full(count, ROWS - 1),
    }[draw]
    values = random.random(count).astype("f")
    request = request_of(tmp_path, ids, lengths, values)

    # Each rank has a third of `item`, and then a third of `tags`.
    (counts,) = request.counts
    ranks = np.repeat([0, 1, 2], counts)
    tables, within = np.divmod(request.rows, np.array([1667, 1667, 1666])[ranks])
    asked = list(zip(tables.tolist(), (1667 * ranks + within).tolist(), strict=True))
    table_of_id = np.repeat([0, 1, 0], lengths.sum(1))
    keys = list(zip(table_of_id.tolist(), ids.tolist(), strict=True))
    assert sorted(asked) == sorted(set(keys))

    positions = lengths[2].sum()
    bag_of_id = [*range(0, 2 * rows, 2), *np.arange(1, 2 * rows, 2).repeat(lengths[1])]
    bag_of_id += range(2 * rows, 2 * rows + positions)
    matrix = np.zeros((2 * rows + positions, len(asked)))
    place = {key: number for number, key in enumerate(asked)}
    for bag, key, value in zip(bag_of_id, keys, values, strict=True):
        matrix[bag, place[key]] += value
    vectors, gradients = random.random(len(asked)), random.random(len(matrix))
    assert request.group_lengths == [rows, positions]
    assert summed(request.to_bags, vectors) == pytest.approx(matrix @ vectors)
    expected = matrix.T @ gradients
    for sums in request.to_ids:
        assert np.diff(sums.offsets).max() <= 256
        gradients = summed(sums, gradients)
    assert gradients == pytest.approx(expected)


@pytest.mark.parametrize("id", [-1, ROWS])
def test_an_id_outside_its_table_never_reads_another_table(tmp_path, id):
    with pytest.raises(JobError, match=f"the id {id}, for which the table 'tags' has no row"):
        request_of(tmp_path, np.array([0, id]), np.array([[1], [1], [0]]))


def test_no_stack_has_more_rows_than_32_bits_can_number(tmp_path):
    rows = 2**30
    job = make_job(tmp_path, {"features": {name: {"hash_size": rows} for name in "abc"}})
    nothing = np.zeros(0, "f")
    batch = Batch(np.full(3, rows - 1, "i"), None, None, nothing, np.zeros(1, "f"), None)
    (request,) = routed(batch, routes_of(job, layout_of(job), 1)).requests
    assert 2 * rows > stacks.MAX_ROWS
    assert request.counts == [[1], [1], [1]] and request.rows.tolist() == [rows - 1] * 3
