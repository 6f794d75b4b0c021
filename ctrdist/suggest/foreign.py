"""Recognises the formats that ctrdist doesn't read, so that none is taken for delimited text."""

import codecs
import re
from collections.abc import Sequence

from ctrdist.errors import JobError
from ctrdist.formats.dialect import ENCODING_ADVICE, is_utf8

_ADVICE = "save the rows as Parquet, ORC, Feather, CSV or JSON lines (text may be gzip or zstd)"
_SIGNATURES = {
    "a zip archive or an Excel workbook": rb"PK\x03\x04",
    "an Excel workbook": rb"\xd0\xcf\x11\xe0",
    "an Avro file": rb"Obj\x01",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "a NumPy array": rb"\x93NUMPY",
    "an HDF5 file": rb"\x89HDF",
    "a SQLite database": rb"SQLite format 3\x00",
    "a Hadoop sequence file": rb"SEQ[\x01-\x06]",
    "an Arrow stream": rb"\xff\xff\xff\xff",
    "a Feather file of version 1": rb"FEA1.{0,8}\x00",
    "compressed as a whole, but is no text": rb"PAR1\x15|ARROW1\x00|\x1f\x8b",
    "compressed with bzip2": rb"BZh[1-9]",
    "compressed with xz": rb"\xfd7zXZ",
    "compressed with LZ4": rb"\x04\x22\x4d\x18",
    "compressed with Snappy": rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY",
    "a 7-Zip archive": rb"7z\xbc\xaf",
    "a tar archive": rb"(?=.{0,99}\x00).{257}ustar",
    "a PDF document": rb"%PDF-",
    "XML or HTML": rb"\s*<(\?xml|(?i:!doctype|html|table)\b)",
    "a Git LFS pointer": rb"version https://git-lfs",
    "a Matrix Market file": rb"%%MatrixMarket",
    "an ARFF file": rb"(?:\s*+%[^\n]*+)*+\s*+@(?i:relation)\s",
}
_JSON_START = re.compile(rb'\s*+(\[\s*+[{\[]|\{\s*+")')
_NUMBER = r"[-+]?\.?\d[-+.\deE]*+"
_ROW_PATTERNS = {
    "in Vowpal Wabbit's format": re.compile(rf"{_NUMBER}( [^\s|]++){{0,2}} '?\|(?! .* \| )\S*+ .*"),
    "like libsvm, but with several labels to a row, or with ids that are no numbers": re.compile(
        rf"{_NUMBER}(,\d++)*+( ++[^\s:,;]++:{_NUMBER})++"
    ),
}


def refuse_by_signature(uri: str, head: bytes) -> None:
    """Refuses a file whose first bytes name another format, or are no text."""
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise _refusal(uri, kind)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise JobError(f"{uri} is not UTF-8, but starts like UTF-16; {ENCODING_ADVICE}")
    first_line = re.split(rb"[\r\n]", head, maxsplit=1)[0]
    start = head[:4096]
    if b"\0" in first_line or (b"\0" in start and not is_utf8(start)):
        raise JobError(f"{uri} is not UTF-8 text. If it is text, {ENCODING_ADVICE}; else {_ADVICE}")


def refuse_json_document(uri: str, head: bytes) -> None:
    """For a file that isn't JSON lines. JSON may also be the first cell of a row."""
    if _JSON_START.match(head) and not re.search(rb"[}\]]\t", head):
        raise _refusal(uri, "JSON that doesn't have one whole object on each line")


def refuse_by_rows(uri: str, lines: Sequence[str]) -> None:
    """For a file without a header, whose first `lines` may still hold a delimiter."""
    for kind, pattern in _ROW_PATTERNS.items():
        if 2 * sum(bool(pattern.fullmatch(line)) for line in lines) > len(lines):
            raise _refusal(uri, kind)


def _refusal(uri: str, kind: str) -> JobError:
    return JobError(f"{uri} is {kind}, which ctrdist doesn't read; {_ADVICE}")
