"""Parses libsvm, which has the column `ids`, and libffm, which has `field0`, `field1`, ….

Those are lists of `id:value`. Both formats also have the label, and the column `qid`, which is
missing in the rows that don't give one.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.errors import JobError
from ctrdist.formats.dialect import FileFormat
from ctrdist.formats.files import Chunk
from ctrdist.formats.raw import Raw, TextRows

_LINE = "the line"
"""The column that a message names when no single one is at fault."""
_LIBSVM_WORD = r"^(?P<pair>\d+:[^:]+)$"
_LIBFFM_WORD = r"^(?P<field>\d{1,9}):(?P<pair>\d+:[^:]+)$"


def parse_sparse(rows: TextRows, wanted: Sequence[str], label: str) -> Raw:
    is_ffm = rows.chunk.dialect.format is FileFormat.LIBFFM
    uncommented = pc.list_element(pc.split_pattern(rows.texts, "#", max_splits=1), 0)
    trimmed = pc.ascii_trim_whitespace(uncommented)
    filled = pc.indices_nonzero(pc.binary_length(trimmed))
    texts = trimmed.take(filled)
    word_lists = pc.ascii_split_whitespace(texts)
    first_words = pc.list_element(word_lists, 0)
    labels = pc.if_else(pc.match_substring(first_words, ":"), None, first_words)
    raw = Raw(rows.chunk, {label: labels, _LINE: texts}, rows.lines[filled.to_numpy()])

    words = word_lists.values
    word_rows = pc.list_parent_indices(word_lists).to_numpy()
    matches = pc.extract_regex(words, _LIBFFM_WORD if is_ffm else _LIBSVM_WORD)
    is_pair = matches.is_valid().to_numpy(False)
    is_label_or_qid = pc.starts_with(words, "qid:").to_numpy(False)
    is_label_or_qid[word_lists.offsets.to_numpy()[:-1]] |= labels.is_valid().to_numpy(False)
    expected = "label field:id:value …" if is_ffm else "label id:value …"
    raw.reject(word_rows[~is_pair & ~is_label_or_qid], _LINE, f"is not {expected}")

    pairs = matches.filter(is_pair)
    pair_rows = word_rows[is_pair]
    fields = pairs.field("field").cast(pa.int32()).to_numpy() if is_ffm else np.zeros(len(pairs))
    if "qid" in wanted:
        raw.columns["qid"] = pc.extract_regex(texts, r"(?:^|\s)qid:(?P<qid>\S*)").flatten()[0]
    for name in set(wanted) - {label, "qid"}:
        in_field = fields == _field_number(rows.chunk, name)
        offsets = np.searchsorted(pair_rows[in_field], np.arange(len(texts) + 1)).astype(np.int32)
        raw.columns[name] = pa.ListArray.from_arrays(offsets, pairs.field("pair").filter(in_field))
    return raw


def _field_number(chunk: Chunk, name: str) -> int:
    if chunk.dialect.format is FileFormat.LIBSVM:
        if name != "ids":
            raise JobError(f"{chunk.uri} has no column {name!r}; libsvm has ids")
        return 0
    match = re.fullmatch(r"field(\d+)", name)
    if not match:
        raise JobError(f"{chunk.uri} has no column {name!r}; libffm has field0, field1, …")
    return int(match[1])
