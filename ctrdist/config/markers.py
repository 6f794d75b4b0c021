"""Which values mean "missing" in each field and label.

`data.missing` is one list for the whole job, but 0 and −1 are in it to pad lists, and are ordinary
values elsewhere.
"""

from collections.abc import Sequence

from ctrdist.config.features import Field, JobMarkers, Markers
from ctrdist.config.job import Job

PADDING_IDS = (0, -1)


def field_markers(job: Job, fields: Sequence[Field]) -> dict[str, Markers]:
    """By the name of each of the job's `fields`."""
    usual = JobMarkers(
        ids=_without(job.data.missing, PADDING_IDS if _has_lists(job) else ()),
        numbers=number_markers(job),
        padded_lists=job.data.missing,
    )
    markers = {}
    for field in fields:
        given = field.feature.missing
        markers[field.name] = field.feature.usual_markers(usual) if given is None else given
    return markers


def flag_markers(job: Job) -> Markers:
    """For a label of which 0 and −1 are ordinary values."""
    return _without(job.data.missing, PADDING_IDS)


def number_markers(job: Job) -> Markers:
    return _without(job.data.missing, PADDING_IDS if _has_lists(job) else (0,))


def _has_lists(job: Job) -> bool:
    """A list that an update adds doesn't count, as it may not change how the others are read."""
    return any(feature.may_be_padded and not feature.added for feature in job.features.values())


def _without(markers: Markers, numbers: Sequence[int]) -> Markers:
    return tuple(marker for marker in markers if _as_number(marker) not in numbers)


def _as_number(marker: str) -> float | None:
    try:
        return float(marker)
    except ValueError:
        return None
