"""Counts each field's missing, unseen and cut values, piece by piece."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ctrdist.features.cells import Keys
from ctrdist.features.encoder import Encoder
from ctrdist.features.hashing import distinct, sketch
from ctrdist.features.shares import marks
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.shards import AS_BEFORE


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    """Keyed by `split/statistic/field`, as in `train/missing/user`."""
    sketches: dict[str, np.ndarray] = field(default_factory=dict)

    def add_rows(
        self,
        split: str,
        encoder: Encoder,
        examples: Examples,
        ids: Mapping[str, np.ndarray],
        chosen: np.ndarray,
    ) -> None:
        for item in encoder.fields:
            if (held := examples.values.get(item.name)) is None:
                continue
            if item.feature.train_only and split != "train":
                continue
            found = marks(item, held, ids.get(item.name), chosen)
            if isinstance(held, Keys) and item.hash_size and split == "train":
                self._merge_sketch(item.name, sketch(held.keys * found["ids"]))
            for what, mask in found.items():
                self.counts[f"{split}/{what}/{item.name}"] += int(np.count_nonzero(mask))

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
        """Statistics per field. The out-of-vocabulary rate uses held-out rows, if there are any."""
        held_out = [split for split in rows if split not in ("train", *AS_BEFORE)] or ["train"]
        described = {}
        for item in encoder.fields:
            size = encoder.layout.tables.get(item.table or "")
            facts: dict[str, Any] = {"kind": item.feature.kind, "table_rows": size}
            if item.feature.kind != "cross":
                facts["missing"] = self.counts[f"train/missing/{item.name}"] / rows["train"]
            if item.counted and size:
                unseen, ids = (
                    sum(self.counts[f"{split}/{what}/{item.name}"] for split in held_out)
                    for what in ("unseen", "ids")
                )
                facts |= {
                    "values": len(encoder.vocabulary(item).keys),
                    "unseen": unseen / max(ids, 1),
                }
            elif item.name in self.sketches and size:
                values = distinct(self.sketches[item.name])
                facts |= {
                    "values": values,
                    "collisions": -math.expm1(-max(values - 1, 0) / (size - 1)),
                }
            if item.feature.max_length or item.target:
                facts["cut_rows"] = sum(
                    self.counts[f"{s}/cut/{item.name}"] for s in rows.keys() - AS_BEFORE
                )
            if item.target:
                facts["mean_length"] = self.counts[f"train/ids/{item.name}"] / rows["train"]
            described[item.name] = facts
        return described

    def _merge_sketch(self, name: str, registers: np.ndarray) -> None:
        self.sketches[name] = np.maximum(self.sketches.get(name, registers), registers)
