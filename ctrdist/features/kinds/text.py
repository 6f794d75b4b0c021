"""`kind: text`: free text in each cell, such as a query or a title, read as a bag of its words."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from ctrdist.config.features import MAX_IDS, Field, JobMarkers, Markers
from ctrdist.features import cells
from ctrdist.features.bags import as_lists, places_in_row
from ctrdist.features.cells import Cells
from ctrdist.features.field_encoder import Array
from ctrdist.features.hashing import text_keys
from ctrdist.features.keyed import KeyedFeature, KeyEncoder
from ctrdist.features.layout import FieldColumns, Lookup
from ctrdist.features.parsed import Keys, Parsed
from ctrdist.formats.arrays import flattened, printable
from ctrdist.formats.parse import Raw

_BETWEEN_WORDS = r"[^\pL\pM\pN]+"
_WORD_BY_ITSELF = r"[\x{3040}-\x{3096}\x{309d}-\x{30ff}\x{3400}-\x{9fff}]\pM*"
"""Kana and Chinese characters, which are written without spaces."""
_LONE_MARKS = r"(^| )\pM+"
"""Those of a symbol, such as the one that gives an emoji its colour."""


class Text(KeyedFeature):
    holds_lists = True

    max_length: int = pydantic.Field(default=100, ge=1, le=MAX_IDS)
    """Keep a text's first N words."""

    def fields(self, name: str) -> list[Field]:
        fields = super().fields(name)
        return [dataclasses.replace(field, max_length=self.max_length) for field in fields]

    def usual_markers(self, job: JobMarkers) -> Markers:
        return job.ids

    def lookups(self, field: Field, single: Lookup) -> list[Lookup]:
        return [dataclasses.replace(single, valued=True, is_bag=True)]

    def encoder_class(self) -> type["TextEncoder"]:
        return TextEncoder


class TextEncoder(KeyEncoder[Text]):
    def read(self, raw: Raw, earlier: Mapping[str, Parsed]) -> Keys:
        column = cells.cells(raw, self.field.column)
        is_missing = cells.keys(column, self.markers, respelled=False).keys == 0
        lengths, words = flattened(_words(pc.if_else(is_missing, None, _folded(column))))
        keys, rows = text_keys(words), np.repeat(np.arange(len(lengths)), lengths)
        keys, rows = keys[keys != 0], rows[keys != 0]
        kept = places_in_row(rows) < self.feature.max_length
        cut = np.bincount(rows, minlength=len(lengths)) > self.feature.max_length
        return Keys(keys[kept], rows[kept], cut=cut)

    def read_cells(self, column: Cells) -> Keys:
        return Keys(text_keys(_folded(column)))

    def id_columns(
        self, parsed: Keys, ids: np.ndarray, names: FieldColumns, count: int
    ) -> dict[str, Array]:
        (lookup,) = names.lookups
        assert parsed.rows is not None
        assert lookup.values
        lengths = np.bincount(parsed.rows, minlength=count)
        shares = (1 / lengths[parsed.rows]).astype(np.float32)
        return {lookup.ids: as_lists(ids, lengths), lookup.values: as_lists(shares, lengths)}

    def recipe(self) -> dict[str, Any]:
        return {"max_length": self.feature.max_length}


def _folded(column: Cells) -> pa.Array:
    """In one Unicode form and in lower case, where Arrow knows of no final sigma."""
    texts = pc.utf8_normalize(printable(cells.texts(column)), "NFKD")
    return pc.replace_substring(pc.utf8_lower(texts), "ς", "σ")


def _words(texts: pa.Array) -> pa.Array:
    """A list for each text, in which some words are empty.

    Arrow takes milliseconds to compile Unicode's classes in each call, which ASCII is spared.
    """
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return pc.split_pattern(pc.replace_substring_regex(texts, "[^a-z0-9]+", " "), " ")
    texts = pc.replace_substring_regex(texts, _BETWEEN_WORDS, " ")
    texts = pc.replace_substring_regex(texts, _LONE_MARKS, " ")
    return pc.split_pattern(pc.replace_substring_regex(texts, _WORD_BY_ITSELF, r" \0 "), " ")
