"""The compiled loops over strings and numbers, against Python's own arithmetic."""

import math
import re

import numpy as np
import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st

from ctrdist.features.hashing import text_keys
from ctrdist.features.numeric import FLOAT32_MAX, scaled, whole_numbers

DIGITS = st.from_regex(r"-?[0-9]{1,14}", fullmatch=True)


@given(st.lists(st.none() | DIGITS | st.text("-+0123456789.ex /:", max_size=17), min_size=1))
@example(["-0", "007", "", None, "999999999999999"])
@example(["-"])
@example(["0x1F"])
def test_whole_numbers_are_parsed_exactly_and_all_else_is_left_to_arrow(texts):
    found = whole_numbers(pa.array(texts, pa.string()))
    if all(not text or (len(text) < 16 and re.fullmatch("-?[0-9]+", text)) for text in texts):
        assert list(map(repr, found.tolist())) == [repr(float(text or "nan")) for text in texts]
    else:
        assert found is None


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(0, 20))
def test_a_null_is_missing_even_with_bytes_and_in_a_slice(valid, start):
    valid = [True] * start + valid
    _, *buffers = pa.array(["7"] * len(valid)).buffers()
    texts = pa.StringArray.from_buffers(len(valid), *buffers, pa.array(valid).buffers()[1])[start:]
    assert (text_keys(texts) != 0).tolist() == valid[start:]
    assert (whole_numbers(texts) == 7).tolist() == valid[start:]


@given(st.lists(st.floats() | st.integers(-5000, 5000).map(float), min_size=1))
@example([4094.0, 4095.0, 4095.5, 4096.0, -0.0, math.inf, math.nan])
def test_scaling_is_the_signed_logarithm_in_float32(numbers):
    plain = np.float32([0 if x != x else min(max(x, -FLOAT32_MAX), FLOAT32_MAX) for x in numbers])
    logs = np.float32([math.copysign(math.log1p(abs(x)), x) for x in plain.tolist()])
    assert scaled(np.array(numbers), True).tobytes() == logs.tobytes()
    both = scaled(np.array([numbers, numbers]).T, np.array([False, True]))
    assert both.tobytes() == np.stack([plain, logs], 1).tobytes()
