"""Vectors that a tool has written into a text cell."""

import pyarrow as pa
import pyarrow.compute as pc


def split_floats(texts: pa.Array, separator: str) -> pa.Array:
    """Reads `1|2`, and lists as they are printed: `[1.0, 2.0]`, `[1. 2.]` or `{1,2}`."""
    texts = pc.ascii_trim(texts, " \t\r\n[]{}()")
    texts = pc.replace_substring_regex(texts, r"np\.\w+\(|\)", "")
    if separator.strip():
        texts = pc.replace_substring(texts, separator, ",")
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    return pc.split_pattern_regex(texts, r"\s*,\s*|\s+")
