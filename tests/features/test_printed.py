"""A printed list is read in linear time. At these sizes, anything slower runs into the timeout."""

import pytest

from ctrdist.features.printed import printed_items

SIZE = 500_000
pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize(
    "cell",
    [
        "[" + "1" * SIZE + "x]",
        "[" + "1" * SIZE + "." + "1" * SIZE + "e]",
        "[" + "np." * SIZE + "]",
        '["' + '\\"' * SIZE + "]",
    ],
    ids=["digits", "decimals", "calls", "open quotes"],
)
def test_a_long_cell_that_is_no_list_is_one_id(cell):
    assert printed_items(cell, "|", None) == [cell]


def test_a_long_text_with_a_continued_line_is_one_item():
    cell = "['" + "\\'" * SIZE + "\\\n']"
    assert printed_items(cell, "|", ":") == ["'" * SIZE]
