"""Counts each field's missing, unseen and cut values, piece by piece."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrdist.config.features import Field
from ctrdist.features.encoder import Encoder
from ctrdist.features.hashing import distinct, sketch
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.manifest import tally_key
from ctrdist.prepare.shards import AS_BEFORE


@dataclass
class Tally:
    counts: Counter[str] = dataclasses.field(default_factory=Counter)
    """By `tally_key`."""
    sketches: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def add_rows(
        self,
        split: str,
        encoder: Encoder,
        examples: Examples,
        ids: Mapping[str, np.ndarray],
        chosen: np.ndarray,
    ) -> None:
        fields = encoder.fields if split == "train" else encoder.served_fields
        for field in fields:
            if field.crosses:
                continue
            field_encoder, parsed = encoder.by_field[field.name], examples.values[field.name]
            marks = field_encoder.marks(parsed, ids.get(field.name), chosen)
            if field.hash_size and split == "train":
                keys = field_encoder.keys(parsed)
                chosen_keys = keys if chosen.all() else np.where(parsed.by_id(chosen), keys, 0)
                self._merge_sketch(field.name, sketch(chosen_keys))
            for statistic, count in marks.counts().items():
                self.counts[tally_key(split, statistic, field.name)] += count

    def add(self, stored: Mapping[str, Any]) -> None:
        self.counts.update(stored["counts"])
        for name, registers in stored["sketches"].items():
            self._merge_sketch(name, np.frombuffer(bytes.fromhex(registers), np.uint8))

    def stored(self) -> dict[str, Any]:
        return {
            "counts": self.counts,
            "sketches": {k: v.tobytes().hex() for k, v in self.sketches.items()},
        }

    def fields(self, encoder: Encoder, rows: Mapping[str, int]) -> dict[str, dict[str, Any]]:
        """Statistics per field. `rows` has the size of each split."""
        return {field.name: self._facts(field, encoder, rows) for field in encoder.fields}

    def _facts(self, field: Field, encoder: Encoder, rows: Mapping[str, int]) -> dict[str, Any]:
        def total(statistic: str, splits: Iterable[str]) -> int:
            return sum(self.counts[tally_key(split, statistic, field.name)] for split in splits)

        splits = [split for split in rows if split not in AS_BEFORE]
        size = encoder.layout.tables[field.table] if field.table else None
        facts: dict[str, Any] = {"kind": field.feature.kind, "table_rows": size}
        if not field.crosses:
            facts["missing"] = total("missing", ["train"]) / rows["train"]
        if field.counted:
            # Training rows made the vocabulary, so held-out rows tell better what is unseen.
            held_out = [split for split in splits if split != "train"] or ["train"]
            facts["values"] = len(encoder.vocabulary(field).keys)
            facts["unseen"] = total("unseen", held_out) / max(total("ids", held_out), 1)
        elif field.hash_size and field.name in self.sketches:
            facts["values"] = distinct(self.sketches[field.name])
            facts["collisions"] = -math.expm1(-max(facts["values"] - 1, 0) / (field.hash_size - 1))
        if field.max_length:
            facts["cut_rows"] = total("cut", splits)
        if field.target:
            facts["mean_length"] = total("ids", ["train"]) / rows["train"]
        return facts

    def _merge_sketch(self, name: str, registers: np.ndarray) -> None:
        self.sketches[name] = np.maximum(self.sketches.get(name, registers), registers)
