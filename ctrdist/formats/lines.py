"""Where the rows of a text file end.

Arrow parses the rows. These offsets let a file be cut into chunks that are parsed on other
machines, and give each row its line number for messages.
"""

from typing import NamedTuple

import numpy as np

from ctrdist.base.compiled import compiled

MAX_LINE = 2**20
"""The longest row, in bytes."""

_LF, _CR, _QUOTE, _TAB, _SPACE = b'\n\r"\t '
_ENDS_ROW, _CONTINUES, _OPEN_QUOTE, _ENCLOSES_ROWS = range(4)


class RowBounds(NamedTuple):
    offsets: np.ndarray
    """[rows + 1]: row i is `text[offsets[i] : offsets[i + 1]]`, with its line end."""
    lines: np.ndarray
    """[rows + 1]: the number of lines before each offset."""
    open_quote: np.ndarray
    """The indices of the rows that open a quote and don't close it."""
    encloses_rows: np.ndarray
    """The indices of the rows that open a quote which only a later, whole row closes."""


def row_bounds(
    text: bytes, delimiter: str | None = None, final: bool = True, width: int = 0
) -> RowBounds:
    """Lines end in LF, CRLF or CR. With a `delimiter`, a quoted value may span lines.

    With a `width`, it may not span lines that have so many columns, and so are rows themselves.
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
        whole_lines = _mark_lines(content, ends, ord(delimiter), width, final, states)
        states = states[:whole_lines]
    last_lines = np.flatnonzero(states != _CONTINUES)
    row_states = states[last_lines]
    return RowBounds(
        offsets=np.append(0, ends[last_lines]),
        lines=np.append(0, last_lines + 1),
        open_quote=np.flatnonzero(row_states == _OPEN_QUOTE),
        encloses_rows=np.flatnonzero(row_states == _ENCLOSES_ROWS),
    )


@compiled(nogil=True)
def _mark_lines(
    content: np.ndarray,
    ends: np.ndarray,
    delimiter: int,
    width: int,
    final: bool,
    states: np.ndarray,
) -> int:
    """Fills in each line's state, and returns the number of lines that belong to whole rows.

    As in Arrow, a quote is special only at the start of a value. A value spans lines only if its
    closing quote ends it, so that a stray quote can't swallow the rows below.
    """
    line = 0
    while line < len(ends):
        first = line
        start = ends[line - 1] if line else 0
        at = start
        while at < ends[line]:
            if content[at] == _QUOTE and (at == start or content[at - 1] == delimiter):
                limit = min(len(content), max(start + MAX_LINE, ends[line]))
                at = _closing_quote(content, at + 1, limit)
                if at >= ends[-1] and limit == len(content) and not final:
                    return first
                if at >= ends[line]:
                    after = content[at + 1] if at + 1 < len(content) else _LF
                    if at >= limit or after not in (delimiter, _LF, _CR):
                        states[line] = _OPEN_QUOTE
                        break
                    last = line
                    while last < len(ends) and at >= ends[last]:
                        last += 1
                    if last == len(ends):
                        return first
                    if width > 1 and _are_rows(content, ends, line, last, delimiter, width):
                        states[line] = _ENCLOSES_ROWS
                        break
                    states[line:last] = _CONTINUES
                    line = last
            at += 1
        line += 1
    return line


@compiled(nogil=True)
def _are_rows(
    content: np.ndarray, ends: np.ndarray, first: int, last: int, delimiter: int, width: int
) -> bool:
    """Whether the lines `first` and `last`, and most of all from one to the other, are whole rows.

    A comma or a semicolon that a space follows is taken for prose.
    """
    rows = 0
    for line in range(first, last + 1):
        start = ends[line - 1] if line else 0
        columns = 1
        for at in range(start, ends[line]):
            is_prose = delimiter != _TAB and at + 1 < len(content) and content[at + 1] == _SPACE
            if content[at] == delimiter and not is_prose:
                columns += 1
        if columns == width:
            rows += 1
        elif line in (first, last):
            return False
    return 2 * rows > last + 1 - first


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
