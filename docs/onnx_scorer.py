"""Scores raw rows with ONNX Runtime and NumPy alone, as docs/onnx.md describes. Copy it freely.

python onnx_scorer.py bundle/onnx rows.csv
"""

import csv
import itertools
import json
import math
import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime

MASK = 2**64 - 1


def mix(x: int) -> int:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    x ^= x >> 31
    return (x - 2**64 if x >> 63 else x) or 1


def key_of(text: str) -> int:
    data = text.encode().strip(bytes(range(33)))
    data = re.sub(rb"^(-?\d+|-)\.0+$", rb"\1", data)
    state = 0xCBF29CE484222325
    for byte in data.lower() if data.lower() in (b"true", b"false") else data:
        state = (state ^ byte) * 0x100000001B3 & MASK
    return mix(state) if data else 0


def crossed_key(ids: list[int]) -> int:
    key = 0
    for part in ids:
        key = mix((key + part + 0x9E3779B97F4A7C15) & MASK)
    return key


def hashed_id(key: int, hash_size: int) -> int:
    return 1 + (((key & MASK) >> 32) * (hash_size - 1) >> 32) if key else 0


class Scorer:
    def __init__(self, folder: str) -> None:
        self.encoding = json.loads(Path(folder, "encoding.json").read_text())
        self.fields = {field["name"]: field for field in self.encoding["fields"]}
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        self.arrays = {path.name: np.load(path, "r") for path in Path(folder).glob("*.npy")}

    def scores(self, row: dict[str, str]) -> list[float]:
        """One for each of the encoding's `outputs`."""
        inputs, ids = {"ids": [], "values": [], "numbers": []}, {}
        for name, field in self.fields.items():  # which come in the order of their `position`
            kind, cell, target = field["kind"], cell_of(field, row), field["input"]
            if target == "numbers":
                x = (number_of(field, cell) - field["mean"]) / field["deviation"]
                x = math.copysign(math.log1p(abs(x)), x) if field["log"] else x
                inputs[target].append(0 if math.isnan(x) else x)
            elif kind == "vector":
                inputs[target] = list(map(float, items(field, cell))) or [0] * field["length"]
            elif kind in ("multi", "sequence"):
                pairs = self.bag(field, row) if kind == "multi" else self.history(field, row)
                pairs += [(0, 0)] * ((field["max_length"] if target == "ids" else 1) - len(pairs))
                inputs.setdefault(target, []).extend(i for i, _ in pairs)
                inputs.setdefault(target.replace("ids", "values"), []).extend(x for _, x in pairs)
            else:
                ids[name] = self.single_id(field, cell, ids)
                inputs["ids"].append(ids[name])
                inputs["values"].append(1)
        feed = {
            item.name: np.array([inputs[item.name]], "i8" if item.name.startswith("ids") else "f4")
            for item in self.session.get_inputs()
        }
        return [float(score[0]) for score in self.session.run(self.encoding["outputs"], feed)]

    def single_id(self, field: dict, cell: str, earlier: dict[str, int]) -> int:
        if field["kind"] == "cross":
            key = crossed_key([self.crossed_part(name, earlier[name]) for name in field["crosses"]])
            return hashed_id(key, field["hash_size"])
        if field["kind"] == "numeric":
            x = number_of(field, cell)
            return 0 if math.isnan(x) else 1 + int(np.searchsorted(field["bounds"], x, "right"))
        return self.id_of(field, cell)

    def crossed_part(self, name: str, row: int) -> int:
        file = self.fields[name].get("generations")
        return row + (int(self.arrays[file][row]) << 32) if file else row

    def id_of(self, field: dict, text: str) -> int:
        if is_missing(field, text):
            return 0
        key = key_of(text)
        if "hash_size" in field:
            return hashed_id(key, field["hash_size"])
        keys, ids = (self.arrays[f"{field['vocabulary']}.{part}.npy"] for part in ("keys", "ids"))
        place = np.searchsorted(keys, key)
        return int(ids[place]) if place < len(keys) and keys[place] == key else 1

    def bag(self, field: dict, row: dict[str, str]) -> list[tuple[int, float]]:
        texts, mark = items(field, cell_of(field, row)), field["value_separator"]
        pairs = [text.rsplit(mark, 1) if mark and mark in text else (text, 1) for text in texts]
        if field["values"]:
            pairs = list(zip(texts, items(field, row[field["values"]]), strict=True))
        pairs = [
            (pairs[i][0], float(pairs[i][1])) for i in kept(field, [text for text, _ in pairs])
        ]
        if bounds := field["id_range"]:
            pairs = [pair for pair in pairs if bounds[0] <= float(pair[0]) < bounds[1]]
        if field["sort_ids"]:
            pairs.sort(key=lambda pair: (*rank_of(pair[0]), pair[1]))
        pairs = pairs[: field["max_length"]]
        divisor = len(pairs) if field["pooling"] == "mean" else 1
        return [(self.id_of(field, text), x / divisor) for text, x in pairs]

    def history(self, field: dict, row: dict[str, str]) -> list[tuple[int, float]]:
        first = self.fields[field["beside"] or field["name"]]
        leading, own = items(first, cell_of(first, row)), items(field, cell_of(field, row))
        newest = kept(first, leading)[-field["max_length"] :]
        return [(self.id_of(field, own[i] if own else ""), 1) for i in newest]


def cell_of(field: dict, row: dict[str, str]) -> str:
    return row[field["column"]] if field.get("column") else ""


def is_missing(field: dict, text: str) -> bool:
    return key_of(text) in (0, *map(key_of, field["missing"]))


def number_of(field: dict, text: str) -> float:
    return math.nan if is_missing(field, text) else float(text)


def kept(field: dict, texts: list[str]) -> list[int]:
    """The places of the ids that are neither missing nor padding."""
    places = [i for i, text in enumerate(texts) if not is_missing(field, text)]
    for pad, shortest_run in field["padding"].items():
        pads = {i for i in places if key_of(texts[i]) == key_of(pad)}
        for end in (places, places[::-1]):
            run = set(itertools.takewhile(pads.__contains__, end))
            if len(run) >= shortest_run:
                places = [i for i in places if i not in run]
    return places


def rank_of(text: str) -> tuple[bool, float, int]:
    """Numbers come first, by their size. Other ids follow, by their key."""
    word = {"true": "1", "false": "0"}.get(text.strip().lower(), text.strip())
    is_number = re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", word)
    return not is_number, float(word) if is_number else 0, key_of(text)


def items(field: dict, cell: str) -> list[str]:
    return cell.split(field["separator"]) if cell.strip() else []


if __name__ == "__main__":
    scorer = Scorer(sys.argv[1])
    with open(sys.argv[2], newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            print(*scorer.scores(row))
