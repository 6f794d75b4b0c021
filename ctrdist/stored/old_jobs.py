"""The jobs in checkpoints and bundles of versions 1 to 3, and the defaults that they ran with.

These tables record what was released, so no value in them may change.
"""

import copy
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

Tree = dict[str, Any]
KeyPath = tuple[str, ...]

_MLP = {"widths": [400, 400, 400], "activation": "relu", "batch_norm": False, "dropout": 0}
FEATURE: Tree = {
    "kind": "categorical", "columns": None, "min_count": 1, "expire_after": None,
    "hash_size": None, "table": None, "scale": "log", "buckets": None, "separator": "|",
    "value_separator": None, "values": None, "pooling": "sum", "max_length": None,
    "id_range": None, "printed_lists": True, "sort_ids": False, "target": None, "beside": None,
    "length": None, "dim": None, "train_only": False, "added": False,
}  # fmt: skip
TASK: Tree = {
    "label": None, "kind": "binary", "weight": 1, "after": None, "positive": None, "negative": None,
}  # fmt: skip
JOB: Tree = {
    "task": "binary",
    "data": {
        "train": None, "valid": None, "test": None,
        "split": {
            "valid": 0, "test": 0, "seed": 0, "column": None, "valid_from": None, "test_from": None,
        },
        "format": "auto", "delimiter": None, "columns": None, "missing": [], "label": "label",
        "positive": None, "negative": None, "weight": None, "keep_negatives": 1,
        "max_bad_share": 0, "prepared_dir": None,
    },
    "tasks": {},
    "model": {
        "name": "deepfm", "head": None, "options": {}, "dim": 16, "init_std": 0.01,
        "init_from": None, "mlp": _MLP, "sequence": "mean", "sequence_width": 32, "merge": "sum",
        "inner": "pairwise", "outer": "sum_pooled", "cross_layers": 3, "cross_rank": None,
        "structure": "parallel", "bottom_widths": [512, 256], "second_mlp": None,
        "gate_widths": [64], "gate_fields": [[], []], "fusion_heads": 1, "attention_heads": 2,
        "attention_layers": 3, "attention_width": 16, "cin_widths": [32, 32], "mask_blocks": 3,
        "mask_norm": True, "mask_width": 64, "experts": 4, "task_experts": 1, "expert_layers": 2,
        "tower": _MLP | {"widths": [64]},
    },
    "train": {
        "batch_size": 4096, "epochs": 1, "seed": 0, "shuffle": True, "shuffle_rows": 262_144,
        "precision": "auto", "compile": "auto", "optimizer": "adam", "lr": 0.001,
        "weight_decay": 0, "clip_norm": None, "max_skipped_share": 0.05, "warmup_steps": 0,
        "decay": "none", "warm_start": None, "update_from": None,
    },
    "tables": {
        "optimizer": "rowwise_adagrad", "lr": 0.01, "initial_sum": None, "forget": 0, "l2": 0,
        "replicate_up_to": 0, "replicated_lr": None, "dtype": "fp32", "sharding": "auto", "pin": {},
    },
    "validation": {
        "every_steps": None, "max_rows": None, "metric": None, "patience": None,
        "plateau_factor": 1, "plateau_patience": 1,
    },
}  # fmt: skip


def migrated(job: Tree) -> Tree:
    """A job of version 1 or 2 as one of version 3, with every key that its model depends on."""
    job = _merged(_defaults_of(job), job)
    legacy = _legacy_rules(job)
    job["train"]["accept"] = False
    for feature in job["features"].values():
        feature["dropped"] = False
        has_markers = feature["kind"] not in ("cross", "vector")
        feature["missing"] = job["data"]["missing"] if has_markers else None
    if job["tables"]["initial_sum"] is None:
        job["tables"]["initial_sum"] = 0
    return job | {"legacy": legacy}


def _legacy_rules(job: Tree) -> list[str]:
    """Those that make a difference to this job."""
    data = job["data"]
    tasks = job["tasks"].values()
    kinds = [task["kind"] for task in tasks] or [job["task"]]
    is_random = data["split"]["valid"] or data["split"]["test"] or data["keep_negatives"] < 1
    has_vocabulary = any(
        feature["kind"] in ("categorical", "multi") and not feature["hash_size"]
        for feature in job["features"].values()
    )
    applies = {
        "fingerprints": True,
        "spelling": True,
        "padded_rate": job["tables"]["initial_sum"] is None,
        "marked_labels": data["missing"],
        "whole_labels": data["max_bad_share"] and "binary" in kinds,
        "dropped_pending": any(task["after"] for task in tasks),
        "label_units": "regression" in kinds,
        "chunk_draws": is_random,
        "untrained_unseen": has_vocabulary,
    }
    return [rule for rule, matters in applies.items() if matters]


def defaulted(job: Tree) -> list[str]:
    """The dotted keys that the job's author may have left out: those that hold their default."""
    defaults = _defaults_of(job)
    old = dict(_leaves(_merged(defaults, job)))
    unchanged = [key for key, default in _leaves(defaults) if old.get(key) == default]
    return unchanged + [key for key, _ in _leaves(migrated(job)) if key not in old]


def lacking_in_version_3(job: Tree) -> list[KeyPath]:
    """The path of each key that a job of version 3 lacks. In each, null means what it did then."""
    data_keys = "encoding", "header", "quoting"
    paths: list[KeyPath] = [("data", key) for key in data_keys if key not in job["data"]]
    for name, feature in job["features"].items():
        if feature["kind"] == "numeric" and "decimal" not in feature:
            paths.append(("features", name, "decimal"))
        if feature["kind"] in ("categorical", "multi") and feature.get("hash_size"):
            paths.append(("features", name, "hash_spelling"))
    return paths


def with_nulls(job: Tree, paths: Iterable[KeyPath]) -> Tree:
    job = copy.deepcopy(job)
    for *sections, key in paths:
        functools.reduce(operator.getitem, sections, job)[key] = None
    return job


def _defaults_of(job: Tree) -> Tree:
    return JOB | {
        "features": dict.fromkeys(job["features"], FEATURE),
        "tasks": dict.fromkeys(job.get("tasks", ()), TASK),
    }


def _merged(defaults: Tree, given: Tree) -> Tree:
    merged = defaults | given
    for key, default in defaults.items():
        if isinstance(default, dict):
            merged[key] = _merged(default, merged[key])
    return merged


def _leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
