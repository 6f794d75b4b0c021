"""Scores raw rows with ONNX Runtime and NumPy alone, as docs/onnx.md describes. Copy it freely.

python onnx_scorer.py bundle/onnx rows.csv

Each cell is text. A row that ctrdist would refuse raises ValueError.
"""

import ast
import contextlib
import csv
import itertools
import json
import math
import re
import sys
import unicodedata
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import onnxruntime

VERSION = 3
MISSING, UNSEEN = 0, 1
MAX_ITEMS = 10_000
MASK = 2**64 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
SPACES = " \t\n\r\v\f"


def matches(pattern: str, text: str) -> re.Match | None:
    return re.fullmatch(pattern, text, re.ASCII | re.DOTALL)


# Ids


def mix(x: int) -> int:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    x ^= x >> 31
    return (x - 2**64 if x >> 63 else x) or 1


def key_of(text: str) -> int:
    data = text.encode().strip(bytes(range(33)))
    data = re.sub(rb"^(-?\d+|-)\.0+$", rb"\1", data)
    if data.lower() in (b"true", b"false"):
        data = data.lower()
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 & MASK
    return mix(state) if data else 0


def crossed_key(ids: list[int]) -> int:
    key = 0
    for part in ids:
        key = mix((key + part + 0x9E3779B97F4A7C15) & MASK)
    return key


def hashed_id(key: int, hash_size: int) -> int:
    return 1 + (((key & MASK) >> 32) * (hash_size - 1) >> 32) if key else MISSING


DATE = r"\d{4}-\d\d-\d\d"
CLOCK = r"\d\d:\d\d:\d\d"
FRACTION = r"(?:\.0+|(\.\d*[1-9])0*)?"
ZONE = r"(?:Z|\+00:?00|([+-]\d\d):?(\d\d))?"
TIME_RULES = {
    rf"^({DATE})T({CLOCK})": r"\1 \2",
    rf"^((?:{DATE} )?{CLOCK}){FRACTION}{ZONE}\Z": r"\1\2\3\4",
    rf"^({DATE}) 00:00:00\Z": r"\1",
}


def usual_spelling(text: str) -> str:
    for pattern, replacement in TIME_RULES.items():
        text = re.sub(pattern, replacement, text, flags=re.ASCII)
    if len(text) > 15 and matches(r"-?\d{1,7}\.\d+(e-\d\d?)?", text):
        single = np.float32(float(text))
        if float(single) == float(text):
            return np.format_float_positional(single, trim="-")
    if matches(r"-?\d(\.\d+)?e[+-]\d\d?", text):
        return format(Decimal(text), "f")
    return text


def field_key(field: dict, text: str) -> int:
    """0 if the id is missing."""
    key = key_of(usual_spelling(text) if field["respelled"] else text)
    markers = set(map(key_of, field["missing"]))
    return 0 if key in markers or key_of(text) in markers else key


# Numbers

NO_NUMBER = ("", "na", "n/a", "nan", "null", "none", "\\n")
BOOLEANS = {"true": "1", "false": "0"}
NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?"
NOT_FINITE = r"[+-]?(nan(\(\w*\))?|inf(inity)?)"
COMMA_NUMBER = r"[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)(e[+-]?\d+)?"


def word_of(text: str) -> str:
    return text.strip(SPACES).encode().lower().decode()


def number_of(text: str, markers: list[str] = (), decimal: str | None = None) -> float:
    """NaN if it is missing."""
    word = word_of(text)
    if word in NO_NUMBER or word in map(str.lower, markers):
        return math.nan
    word = BOOLEANS.get(word, word)
    if decimal:
        if not matches(COMMA_NUMBER, word):
            raise ValueError(f"{text!r} is not a number with a decimal comma")
        word = word.replace(".", "").replace(",", ".")
        markers = [marker.replace(",", ".") for marker in markers]
    elif not matches(f"{NUMBER}|{NOT_FINITE}", word):
        raise ValueError(f"{text!r} is not a number")
    number = float(word.partition("(")[0])
    for marker in markers:
        with contextlib.suppress(ValueError):
            mark = float(marker)
            if number == mark or (mark % 1 and number == float(np.float32(mark))):
                return math.nan
    if abs(number) > FLOAT32_MAX:
        raise ValueError(f"{text!r} is not a finite number")
    return number


def scaled(field: dict, number: float) -> float:
    if math.isnan(number):
        return 0
    x = (number - field["mean"]) / field["deviation"]
    x = float(np.float32(min(max(x, -FLOAT32_MAX), FLOAT32_MAX)))
    return math.copysign(math.log1p(abs(x)), x) if field["log"] else x


def bucket_of(field: dict, number: float) -> int:
    if math.isnan(number):
        return MISSING
    if field["snaps"]:
        number = snapped(number, field["bounds"])
    return 1 + int(np.searchsorted(field["bounds"], number, "right"))


def snapped(number: float, bounds: list[float]) -> float:
    """A number counts as a boundary if one is the other's float32 rounding."""
    with np.errstate(over="ignore"):
        alike = np.flatnonzero(np.array(bounds, np.float32) == np.float32(number))
    if not len(alike):
        return number
    bound = bounds[alike[0]]
    single = float(np.float32(number))
    printed = float(str(np.float32(number)))
    small = abs(single) < 2**24
    is_single = number == single and (small or bound == printed)
    bound_is_single = bound == single and (small or number == printed)
    return bound if (is_single or bound_is_single) and single != printed else number


def vector_of(field: dict, cell: str) -> list[float]:
    text = re.sub(r"np\.\w+\(|\)", "", cell.strip(" \t\r\n[]{}()"), flags=re.ASCII)
    if field["separator"].strip():
        text = text.replace(field["separator"], ",")
    floats = [number_of(item) for item in re.split(r"\s*,\s*|\s+", text, flags=re.ASCII)]
    if all(map(math.isnan, floats)):
        return [0] * field["length"]
    if any(map(math.isnan, floats)) or len(floats) != field["length"]:
        raise ValueError(f"{cell!r} is not {field['length']} numbers")
    return floats


# Times

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EARLIEST = datetime(1000, 1, 1, tzinfo=UTC)
LATEST = datetime(3000, 1, 1, tzinfo=UTC)
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
ISO_8601 = (
    rf"{DATE}(?P<clock>[t ]([01]\d|2[0-3]):\d\d(:\d\d([.,]\d+)?)?)?"
    r"(?(clock) ?(?P<offset>z|utc|[+-]\d\d(:?[0-5]\d)?)?)"
)


def time_id(field: dict, text: str) -> int:
    word = word_of(text)
    if word in (*NO_NUMBER, "nat") or word in map(str.lower, field["missing"]):
        return MISSING
    if matches(NUMBER, word):
        number = number_of(word, field["missing"])
        if math.isnan(number):
            return MISSING
        time = counted_time(field, number)
    else:
        time = written_time(field, word)
    if not EARLIEST <= time.replace(tzinfo=time.tzinfo or UTC) < LATEST:
        raise ValueError(f"{text!r} is not between the years 1000 and 2999")
    if time.tzinfo:
        time = time.astimezone(ZoneInfo(field["zone"]))
    return 1 + (time.hour if field["part"] == "hour" else time.weekday())


def counted_time(field: dict, number: float) -> datetime:
    if not field["unit"]:
        raise ValueError(f"{field['name']!r} has no unit for the number {number}")
    seconds = number / PER_SECOND[field["unit"]]
    is_in_1970 = 0 <= seconds < 365 * 86_400
    if abs(seconds) > 5e10 or is_in_1970:
        raise ValueError(f"{number} does not count {field['unit']}")
    return EPOCH + timedelta(seconds=math.floor(seconds))


def written_time(field: dict, word: str) -> datetime:
    """One that has no zone is on the clocks of the field's."""
    parts = matches(ISO_8601, word)
    if not parts or (field["part"] == "hour" and not parts["clock"]):
        raise ValueError(f"{word!r} is not a time")
    offset = (parts["offset"] or "").replace("utc", "z").upper()
    time = datetime.fromisoformat(word[:10] + (parts["clock"] or "") + offset)
    if offset or not parts["clock"] or field["without_offset"] == "local":
        return time
    if field["without_offset"] is None and field["zone"] != "UTC":
        raise ValueError(f"{word!r} has no offset")
    return time.replace(tzinfo=UTC)


# Texts


def words_of(text: str) -> list[str]:
    words = [""]
    stands_alone = False
    for char in unicodedata.normalize("NFKD", text).lower().replace("ς", "σ"):
        category = unicodedata.category(char)[0]
        if category == "M":
            words[-1] += char if words[-1] else ""
        elif category in "LN":
            follows_lone_word = stands_alone
            stands_alone = "\u3040" <= char <= "\u30ff" or "\u3400" <= char <= "\u9fff"
            if stands_alone or follows_lone_word:
                words.append("")
            words[-1] += char
        else:
            words.append("")
    return [word for word in words if word]


# Lists

LOOKS_PRINTED = r"\[.*\]|\{.*\}|\(.*,.*\)|(set)?\(\)"
QUOTED = r"""(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
UNREADABLE = re.compile(r"(?s)[\[{](?![^\[\]{}]*[\]}].)(?=.*(,|'|->|\.\.\.))")
TOKEN = re.compile(
    f"(?: (?P<quoted> {QUOTED} )"
    r"""
          | (?P<missing> None | null | NULL | nan | NaN )
          | (?P<bare> [-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)? | [Tt]rue | [Ff]alse )
        ) (?= [\s,:\])}] )
      | np\.\w+\( | [\s,\[\]()]+ | ^\{ | \}$ | (?P<colon> : ) | (?P<other> . )""",
    re.VERBOSE | re.DOTALL,
)


def printed_items(cell: str, separator: str, value_separator: str | None) -> list[str]:
    """The items of `[3, 7]`, `["a", "b"]`, `{'a': 0.5}` and the like."""
    if cell in ("()", "set()"):
        return []
    words = []
    has_colon = False
    for token in TOKEN.finditer(cell):
        kind = token.lastgroup
        if kind == "other" or (kind == "colon" and cell[0] != "{"):
            if (separator not in ", " and separator in cell) or not UNREADABLE.match(cell):
                return cell.split(separator)  # ids with brackets, such as [UNK]
            raise ValueError(f"{cell!r} is a list that is cut short, or whose text has no quotes")
        if kind == "colon":
            has_colon = True
        elif kind:
            words.append("" if kind == "missing" else token[0])
    items = [printed_item(word) for word in words]
    has_pairs = has_colon or cell.startswith("[(")
    if value_separator and not any(value_separator in item for item in items):
        unquoted = re.sub(QUOTED, "", cell, flags=re.DOTALL)
        inner_lists = unquoted.count("[") + unquoted.count("(") - 1
        has_pairs |= inner_lists > 0 and len(items) == 2 * inner_lists
    if not has_pairs:
        return items
    if not value_separator or len(items) % 2:
        raise ValueError(f"{cell!r} has values that the field doesn't read, or an id without one")
    return [value_separator.join(pair) for pair in zip(items[::2], items[1::2], strict=True)]


def printed_item(word: str) -> str:
    if word.startswith(("'", '"')):
        if "\\" not in word:
            return word[1:-1]
        is_json = word[0] == '"' and "\\x" not in word
        try:
            return (json.loads(word) if is_json else ast.literal_eval(word)).encode().decode()
        except SyntaxError:
            raise ValueError(f"{word} has an invalid escape") from None
    exponential = re.fullmatch(r"[-+]?\d\.?(\d*)[eE]\+(\d\d)", word)
    if not exponential:
        return word.removesuffix(".")
    if 8 <= len(exponential[1]) < int(exponential[2]):
        raise ValueError(f"{word} has lost digits")
    return format(Decimal(word).normalize(), "f")


def kept_places(field: dict, texts: list[str]) -> list[int]:
    """The places of the ids that are neither missing nor padding."""
    keys = [field_key(field, text) for text in texts]
    places = [i for i, key in enumerate(keys) if key]
    for pad, shortest_run in field["padding"].items():
        pads = {i for i in places if keys[i] == key_of(pad)}
        for end in (places, places[::-1]):
            run = set(itertools.takewhile(pads.__contains__, end))
            if len(run) >= shortest_run:
                places = [i for i in places if i not in run]
    return places


class Entry(NamedTuple):
    """An id of a list, and the factor on its embedding."""

    text: str
    value: float = 1


def rank_of(field: dict, entry: Entry) -> tuple[bool, float, int, float]:
    """Numbers come first, by their size. Other ids follow, by their key."""
    if field["old_spelling"]:
        number, key = number_of(entry.text, field["missing"]), 0
    else:
        word = BOOLEANS.get(word_of(entry.text), word_of(entry.text))
        number = float(word) if matches(NUMBER, word) else math.nan
        key = field_key(field, entry.text)
    return math.isnan(number), 0 if math.isnan(number) else number, key, entry.value


# Rows


def cell_of(field: dict, row: dict[str, str], key: str = "column") -> str:
    """Letter case is ignored, and the column of an added field may be absent."""
    column = field[key]
    if column is None:
        return ""
    alike = [name for name in row if name.strip().casefold() == column.strip().casefold()]
    if column in row or len(alike) == 1:
        return row[column if column in row else alike[0]]
    if field["added"] and not alike:
        return ""
    raise ValueError(f"the row needs one column named {column!r}")


class Encoding:
    """Turns rows into the model's inputs, as `encoding.json` says."""

    def __init__(self, folder: str) -> None:
        description = json.loads(Path(folder, "encoding.json").read_text())
        if description["version"] != VERSION:
            raise ValueError(f"{folder} is not of version {VERSION}; export the model again")
        self.outputs = description["outputs"]
        self.fields = {field["name"]: field for field in description["fields"]}
        self.arrays = {path.name: np.load(path, "r") for path in Path(folder).glob("*.npy")}

    def inputs(self, row: dict[str, str]) -> dict[str, np.ndarray]:
        """A batch of one row."""
        inputs = defaultdict(list)
        single_ids = {}
        for name, field in self.fields.items():  # which come in the order of their `position`
            kind, target = field["kind"], field["input"]
            if target == "numbers":
                number = number_of(cell_of(field, row), field["missing"], field["decimal"])
                inputs[target].append(scaled(field, number))
            elif kind == "vector":
                inputs[target] = vector_of(field, cell_of(field, row))
            elif kind == "text":
                ids = self.word_ids(field, cell_of(field, row))
                inputs[target] = ids or [MISSING]
                inputs[target.replace("ids", "values")] = [1 / len(ids) for _ in ids] or [0]
            elif kind in ("multi", "sequence"):
                entries = self.bag(field, row) if kind == "multi" else self.history(field, row)
                least = field["max_length"] if target == "ids" else 1
                entries += [Entry("", 0)] * (least - len(entries))
                inputs[target] += [self.id_of(field, entry.text) for entry in entries]
                inputs[target.replace("ids", "values")] += [entry.value for entry in entries]
            else:
                single_ids[name] = self.single_id(field, row, single_ids)
                inputs["ids"].append(single_ids[name])
                inputs["values"].append(1)
                if "ranks" in field:
                    inputs["numbers"].append(field["ranks"][single_ids[name]])
        return {
            name: np.array([values], np.int64 if name.startswith("ids") else np.float32)
            for name, values in inputs.items()
        }

    def single_id(self, field: dict, row: dict[str, str], earlier: dict[str, int]) -> int:
        if field["kind"] == "cross":
            key = crossed_key([self.crossed_part(name, earlier[name]) for name in field["crosses"]])
            return hashed_id(key, field["hash_size"])
        cell = cell_of(field, row)
        if field["kind"] == "numeric":
            return bucket_of(field, number_of(cell, field["missing"], field["decimal"]))
        if field["kind"] == "time":
            return time_id(field, cell)
        if field["kind"] != "categorical":
            raise NotImplementedError(f"this script reads no feature of the kind {field['kind']}")
        return self.id_of(field, cell)

    def crossed_part(self, name: str, row: int) -> int:
        file = self.fields[name].get("generations")
        return row + (int(self.arrays[file][row]) << 32) if file else row

    def id_of(self, field: dict, text: str) -> int:
        key = field_key(field, text)
        if not key:
            return MISSING
        if "hash_size" in field:
            return hashed_id(key, field["hash_size"])
        if self.is_known_as_written(field, text):
            key = key_of(text)
        return self.vocabulary_id(field, key)

    def word_ids(self, field: dict, text: str) -> list[int]:
        if key_of(text) in map(key_of, field["missing"]):
            return []
        keys = map(key_of, words_of(text)[: field["max_length"]])
        if "hash_size" in field:
            return [hashed_id(key, field["hash_size"]) for key in keys]
        return [self.vocabulary_id(field, key) for key in keys]

    def is_known_as_written(self, field: dict, text: str) -> bool:
        if not (field["old_spelling"] and "vocabulary" in field):
            return False
        return self.vocabulary_id(field, key_of(text)) != UNSEEN

    def vocabulary_id(self, field: dict, key: int) -> int:
        keys, ids = (self.arrays[f"{field['vocabulary']}.{part}.npy"] for part in ("keys", "ids"))
        place = np.searchsorted(keys, key)
        return int(ids[place]) if place < len(keys) and keys[place] == key else UNSEEN

    def items(self, field: dict, row: dict[str, str], key: str = "column") -> list[str]:
        cell = cell_of(field, row, key).strip(SPACES)
        items = cell.split(field["separator"]) if cell else []
        if not (field["printed_lists"] and matches(LOOKS_PRINTED, cell)):
            return items
        is_bag_of_ids = field["kind"] == "multi" and key == "column"
        if is_bag_of_ids and self.is_known_as_written(field, items[0]):
            return items
        return printed_items(cell, field["separator"], field.get("value_separator"))

    def entries(self, field: dict, row: dict[str, str]) -> list[Entry]:
        texts = self.items(field, row)
        if field["values"]:
            values = map(number_of, self.items(field, row, "values"))
            return [Entry(text, value) for text, value in zip(texts, values, strict=True)]
        entries = []
        for text in texts:
            if field["value_separator"] and field["value_separator"] in text:
                text, value = text.rsplit(field["value_separator"], 1)
                entries.append(Entry(text, number_of(value)))
            else:
                entries.append(Entry(text))
        return entries

    def bag(self, field: dict, row: dict[str, str]) -> list[Entry]:
        entries = self.entries(field, row)
        places = kept_places(field, [entry.text for entry in entries])
        if any(math.isnan(entries[i].value) for i in places):
            raise ValueError(f"{field['name']!r} has an id without a value")
        if field["id_range"]:
            low, high = field["id_range"]
            numbers = [number_of(entry.text, field["missing"]) for entry in entries]
            places = [i for i in places if low <= numbers[i] < high]
        if field["sort_ids"]:
            ranks = [rank_of(field, entry) for entry in entries]
            places.sort(key=ranks.__getitem__)
        limit = field["max_length"] or MAX_ITEMS
        if len(places) > limit and (field["pooling"] == "slots" or not field["max_length"]):
            raise ValueError(f"{field['name']!r} has more than {limit} ids")
        kept = [entries[i] for i in places[:limit]]
        if field["pooling"] == "mean":
            return [Entry(text, value / len(kept)) for text, value in kept]
        return kept

    def history(self, field: dict, row: dict[str, str]) -> list[Entry]:
        first = self.fields[field["beside"] or field["name"]]
        events = self.items(first, row)
        texts = self.items(field, row)
        if len(texts) != len(events):
            may_be_empty = len(events) <= 1 or field["added"] or field["column"] is None
            if first["column"] and (texts or not may_be_empty):
                raise ValueError(f"{field['name']!r} needs an id for each id of {first['name']!r}")
            texts = [""] * len(events)
        return [Entry(texts[i]) for i in kept_places(first, events)[-field["max_length"] :]]


class Scorer:
    def __init__(self, folder: str) -> None:
        self.encoding = Encoding(folder)
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))

    def scores(self, row: dict[str, str]) -> list[float]:
        """One for each of the encoding's `outputs`."""
        inputs = self.encoding.inputs(row)
        feed = {item.name: inputs[item.name] for item in self.session.get_inputs()}
        return [float(score[0]) for score in self.session.run(self.encoding.outputs, feed)]


if __name__ == "__main__":
    scorer = Scorer(sys.argv[1])
    with open(sys.argv[2], newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            print(*scorer.scores(row))
