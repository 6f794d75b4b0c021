import numpy as np
import pytest

from ctrdist.daily.limits import Past, limits_of
from ctrdist.daily.measures import MEASURES
from ctrdist.prepare.row_sample import RowSample
from ctrdist.stored.chain import Observation

MISSING = MEASURES["missing"].leeway
MANY = 1e9


def days(*values):
    return [Past(Observation(value, MANY)) for value in values]


def test_limits_narrow_in_a_steady_chain_and_widen_in_a_restless_one():
    today = Observation(0.3, MANY)
    assert limits_of(MISSING, today, []) is None
    assert limits_of(MISSING, today, days(0.3)) == pytest.approx((0.3, 0.1, 0.5), abs=1e-3)
    assert limits_of(MISSING, today, days(*[0.3] * 10)) == pytest.approx((0.3, 0.2, 0.4))
    assert limits_of(MISSING, today, days(*[0.2, 0.4] * 5)).high > 0.7


def test_a_small_day_gets_wider_limits():
    past = days(*[0.3] * 10)
    assert limits_of(MISSING, Observation(0.3, 100), past).high > 0.5


def test_an_accepted_day_adds_a_normal_but_no_spread():
    past = [*days(*[0.1] * 8), Past(Observation(0.6, MANY), accepted=True), *days(0.6)]
    assert limits_of(MISSING, Observation(0.6, MANY), past) == pytest.approx((0.6, 0, 0.7))
    undone = [*past, *days(0.1)]
    assert limits_of(MISSING, Observation(0.1, MANY), undone) == pytest.approx((0.1, 0, 0.7))


def sample_of(pieces, size):
    whole = RowSample()
    for piece in pieces:
        whole = whole.merged(RowSample().with_rows(piece, size))
    return whole


def test_small_samples_of_many_pieces_measure_repeats_and_overlap():
    random = np.random.default_rng(0)
    old, new = random.integers(-(2**63), 2**63, (2, 500_000))
    today = random.permutation(np.concatenate([new[:60_000], new[:20_000], old[:20_000]]))
    chain, day = sample_of(np.split(old, 100), 200), sample_of(np.split(today, 20), 800)
    assert len(chain.hashes) <= 2**14
    assert day.repeated().value == pytest.approx(20_000 / 80_000, abs=0.02)
    assert day.overlap(chain).value == pytest.approx(0.2, abs=0.03)
    assert day.is_among(chain) and not sample_of([new], 2**14).is_among(chain)
    assert RowSample.from_stored(day.stored()).overlap(chain) == day.overlap(chain)
