"""Lists and maps that a tool has printed into a text cell, as pandas does when it saves CSV."""

import ast
import decimal
import json
import re

LOOKS_PRINTED = r"(?s)^(\[.*\]|\{.*\}|\(.*,.*\)|(set)?\(\))$"
# Python's regexes backtrack. Each one here can match a text in only one way, so it fails in linear
# time, and the search for items ends at its first failure.
_QUOTED = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
_UNREADABLE = re.compile(r"(?s)[\[{](?![^\[\]{}]*[\]}].)(?=.*(,|'|->|\.\.\.))")
"""A bracket that stays open to the cell's end, around something that only a list would hold."""
_ITEM = re.compile(
    f"(?: (?P<quoted> {_QUOTED} )"
    r"""
          | (?P<missing> None | null | NULL | nan | NaN )
          | (?P<bare> [-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)? | [Tt]rue | [Ff]alse )
        ) (?= [\s,:\])}] )
      | np\.\w+\( | [\s,\[\]()]+ | ^\{ | \}$ | (?P<colon> : ) | (?P<other> . )""",
    re.VERBOSE | re.DOTALL,
)


def printed_items(cell: str, separator: str, value_separator: str | None) -> list[str]:
    """The items of `[3, 7]`, `[3 7]`, `["a", "b"]`, `{3,7}`, `{'a': 0.5}` or `[('a', 0.5)]`.

    A map's pairs are joined by `value_separator`. A cell such as `[UNK]|[a]` holds ids with
    brackets, and is split at `separator`. Raises ValueError if the cell can't be read either way.
    """
    if cell in ("()", "set()"):
        return []
    words: list[str] = []
    has_colon = False
    is_list = True
    for token in _ITEM.finditer(cell):
        kind = token.lastgroup
        if kind == "other" or (kind == "colon" and cell[0] != "{"):
            is_list = False
            break
        if kind == "colon":
            has_colon = True
        elif kind:
            words.append("" if kind == "missing" else token[0])
    if not is_list:
        has_separator = separator not in ", " and separator in cell
        if has_separator or not _UNREADABLE.match(cell):
            return cell.split(separator)
        raise ValueError(
            "is a printed list that is cut short, or whose text is not in quotes (if it is plain "
            "text, set the feature's `printed_lists` to false)"
        )
    items = [_text(word) for word in words]
    if not (has_colon or cell.startswith("[(") or _nested_pairs(cell, items, value_separator)):
        return items
    if not value_separator:
        raise ValueError("holds ids with values; give the feature a `value_separator`")
    if len(items) % 2:
        raise ValueError("has an id without a value")
    return [value_separator.join(pair) for pair in zip(items[::2], items[1::2], strict=True)]


def _nested_pairs(cell: str, items: list[str], value_separator: str | None) -> bool:
    """JSON has no tuples, so a map's pairs come back from it as `[["a", 0.5]]`."""
    if not value_separator or any(value_separator in item for item in items):
        return False
    unquoted = re.sub(_QUOTED, "", cell, flags=re.DOTALL)
    lists = unquoted.count("[") + unquoted.count("(")
    return lists > 1 and len(items) == 2 * (lists - 1)


def _plain_number(text: str) -> str:
    """NumPy prints the float 3 as `3.` or as `3.00e+00`, with at most eight decimals."""
    parts = re.fullmatch(r"[-+]?\d\.?(?P<decimals>\d*)[eE]\+(?P<exponent>\d\d)", text)
    if not parts:
        return text.removesuffix(".")
    if 8 <= len(parts["decimals"]) < int(parts["exponent"]):
        raise ValueError("is a printed list whose numbers have lost digits")
    return format(decimal.Decimal(text).normalize(), "f")


def _text(word: str) -> str:
    if not word.startswith(("'", '"')):
        return _plain_number(word)
    if "\\" not in word:
        return word[1:-1]
    try:
        is_json = word[0] == '"' and "\\x" not in word
        text = json.loads(word) if is_json else ast.literal_eval(word)
        return str(text).encode().decode()  # which refuses a lone surrogate
    except (SyntaxError, ValueError):
        raise ValueError("is a printed list with an invalid escape") from None
