"""`baseline.json`: the average training row as the head gets it, which `explain` starts from."""

from ctrdist.stored.formats import BASELINE
from ctrdist.stored.json_file import JsonFile


class Baseline(JsonFile):
    format = BASELINE

    dense: list[float]
    """The mean of each dense feature."""
    groups: dict[str, list[list[float]]]
    """For each group, [lookups, width]: the mean embedding. A history's is pooled."""
