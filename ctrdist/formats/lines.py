"""Where the rows of a text file end.

Arrow parses the rows. These offsets let a file be cut into chunks that are parsed on other
machines, and give each row its line number for messages.
"""

from typing import NamedTuple

import numpy as np

from ctrdist.base.compiled import compiled

MAX_LINE = 2**20
"""The longest row, in bytes."""

_LF, _CR, _QUOTE = b'\n\r"'
_ENDS_ROW, _CONTINUES, _OPEN_QUOTE = range(3)


class RowBounds(NamedTuple):
    offsets: np.ndarray
    """[rows + 1]: row i is `text[offsets[i] : offsets[i + 1]]`, with its line end."""
    lines: np.ndarray
    """[rows + 1]: the number of lines before each offset."""
    open_quote: np.ndarray
    """The indices of the rows that open a quote and don't close it."""


def row_bounds(text: bytes, delimiter: str | None = None, final: bool = True) -> RowBounds:
    """Lines end in LF, CRLF or CR. With a `delimiter`, a quoted value may span lines.

    Unless `text` is `final`, a last row that may go on after it is left out.
    """
    content = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(content == _LF) + 1
    if b"\r" in text:
        returns = np.flatnonzero(content[:-1] == _CR) + 1
        ends = np.sort(np.append(ends, returns[content[returns] != _LF]))
    if final and text and not text.endswith(b"\n"):
        ends = np.append(ends, len(text))
    states = np.full(len(ends), _ENDS_ROW, np.uint8)
    if delimiter and b'"' in text:
        states = states[: _mark_lines(content, ends, ord(delimiter), final, states)]
    last = np.flatnonzero(states != _CONTINUES)
    open_quote = np.flatnonzero(states[last] == _OPEN_QUOTE)
    return RowBounds(np.append(0, ends[last]), np.append(0, last + 1), open_quote)


@compiled(nogil=True)
def _mark_lines(
    content: np.ndarray, ends: np.ndarray, delimiter: int, final: bool, states: np.ndarray
) -> int:
    """Fills in each line's state, and returns the number of lines that belong to whole rows.

    As in Arrow, a quote is special only at the start of a value. A value spans lines only if its
    closing quote ends it, so that a stray quote can't swallow the rows below.
    """
    line = 0
    while line < len(ends):
        first = line
        start = at = ends[line - 1] if line else 0
        while at < ends[line]:
            if content[at] == _QUOTE and (at == start or content[at - 1] == delimiter):
                limit = min(len(content), max(start + MAX_LINE, ends[line]))
                at = _closing_quote(content, at + 1, limit)
                if at >= ends[-1] and limit == len(content) and not final:
                    return first
                after = content[at + 1] if at + 1 < len(content) else _LF
                if at >= ends[line] and (at >= limit or after not in (delimiter, _LF, _CR)):
                    states[line] = _OPEN_QUOTE
                    break
                while at >= ends[line]:
                    if line + 1 == len(ends):
                        return first
                    states[line] = _CONTINUES
                    line += 1
            at += 1
        line += 1
    return line


@compiled(nogil=True)
def _closing_quote(content: np.ndarray, at: int, limit: int) -> int:
    """Two quotes in a row stand for one. Returns `limit` or more if no quote closes the value."""
    while at < limit:
        if content[at] == _QUOTE:
            if at + 1 == len(content) or content[at + 1] != _QUOTE:
                break
            at += 1
        at += 1
    return at
