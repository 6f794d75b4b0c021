"""The rules of older formats that a stored model or run may rest on."""

from typing import Literal

LegacyRule = Literal[
    "fingerprints", "spelling", "padded_rate", "marked_labels", "whole_labels", "dropped_pending",
    "label_units", "chunk_draws", "untrained_unseen", "short_batches",
]  # fmt: skip
"""See "Legacy rules" in docs/formats.md."""
