"""`kind: time`: a moment in each cell, which gives the fields NAME_hour and NAME_weekday."""

import datetime
import functools
import zoneinfo
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from ctrdist.config.features import (
    DimKey,
    Feature,
    Field,
    JobMarkers,
    Markers,
    MissingKey,
    TrainOnlyKey,
)
from ctrdist.config.section import listed
from ctrdist.errors import suggestion
from ctrdist.features import cells
from ctrdist.features.cells import Cells
from ctrdist.features.field_encoder import CellWriter, FieldEncoder
from ctrdist.features.parsed import Numbers
from ctrdist.features.vocabulary import MISSING
from ctrdist.formats.arrays import printable

Part = Literal["hour", "weekday"]

_HOUR = 3600
_DAY = 24 * _HOUR
_WEEKDAY_OF_1970 = 3
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EARLIEST = datetime.datetime(1000, 1, 1, tzinfo=datetime.UTC).timestamp()
_LATEST = datetime.datetime(3000, 1, 1, tzinfo=datetime.UTC).timestamp()
_ISO_8601 = (
    r"^(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)"
    r"(?:[t ](?P<hour>\d\d):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?"
    r"(?P<offset>z|utc|(?P<sign>[+-])(?P<offset_hours>\d\d)(?::?(?P<offset_minutes>\d\d))?)?)?$"
)


@dataclass(frozen=True, kw_only=True)
class _TimeField(Field):
    part: Part


class Time(Feature):
    missing: MissingKey = None
    zone: str = "UTC"
    """The time zone in which hours and weekdays are told, such as `Europe/Berlin`."""
    unit: Literal["s", "ms", "us", "ns"] | None = None
    """What a number counts since 1970 in UTC: `s`, `ms`, `us` or `ns`. Numbers need it."""
    without_offset: Literal["utc", "local"] | None = None
    """Whether a time with no offset is in `utc`, or `local` to a `zone` other than UTC."""
    parts: Annotated[tuple[Part, ...], pydantic.BeforeValidator(listed)] = pydantic.Field(
        default=("hour", "weekday"), min_length=1
    )
    """The fields to make: `hour`, `weekday` or both."""
    dim: DimKey = None
    train_only: TrainOnlyKey = False

    @pydantic.field_validator("zone")
    @classmethod
    def _is_a_zone(cls, zone: str) -> str:
        try:
            zoneinfo.ZoneInfo(zone)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            known = sorted(zoneinfo.available_timezones())
            hint = suggestion(zone, known) if known else "run: pip install tzdata"
            raise ValueError(f"there is no time zone {zone!r}; {hint}") from None
        return zone

    def fields(self, name: str) -> list[Field]:
        return [
            _TimeField(f"{stem}_{part}", column, self, table=f"{stem}_{part}", part=part)
            for stem, column in self.field_columns(name)
            for part in self.parts
        ]

    def usual_markers(self, job: JobMarkers) -> Markers:
        return job.numbers

    def encoder_class(self) -> type["TimeEncoder"]:
        return TimeEncoder


class _Times(NamedTuple):
    """Times as a column has them."""

    seconds: np.ndarray
    """Since 1970, in UTC or else on the clock that they were read from. NaN if missing."""
    is_utc: np.ndarray
    is_date: np.ndarray
    """Whether it has no time of day."""


class _LocalTimes(Numbers):
    """Whole seconds since 1970 on the zone's clocks."""

    def row_sums(self, count: int) -> np.ndarray:
        return np.nan_to_num(self.numbers, nan=-1).astype(np.int64)

    def binned(self) -> None:
        """Each day has another weekday, and an update must not be stopped for that."""
        return None


class TimeEncoder(FieldEncoder[Time, _LocalTimes]):
    @functools.cached_property
    def part(self) -> Part:
        return cast(_TimeField, self.field).part

    def read_cells(self, column: Cells) -> _LocalTimes:
        seconds, is_utc, is_date = self._times(column)
        is_far = (seconds < _EARLIEST) | (seconds >= _LATEST)
        column.reject(is_far, "is not between the years 1000 and 2999; check the feature's `unit`")
        seconds = np.where(is_far, np.nan, np.floor(seconds))
        is_present = ~np.isnan(seconds)
        if self.part == "hour":
            column.reject(is_date & is_present, "has no time of day; set `parts: weekday`")
        zone, without_offset = self.feature.zone, self.feature.without_offset
        if zone == "UTC":
            return _LocalTimes(seconds)
        if without_offset is None:
            column.reject(
                is_present & ~is_utc & ~is_date,
                f"has no offset, so it may be in UTC or in {zone}; set the feature's "
                "`without_offset` to utc or local",
            )
        moved = is_present & (~is_date if without_offset == "utc" else is_utc)
        seconds[moved] += _utc_offsets(seconds[moved], zoneinfo.ZoneInfo(zone))
        return _LocalTimes(seconds)

    def cell_writer(self) -> CellWriter:
        """Arrow gives all the datetimes of a list the first one's zone, or lack of one."""
        return _as_iso_text

    @property
    def table_rows(self) -> int:
        return 1 + (24 if self.part == "hour" else 7)

    def ids(self, parsed: _LocalTimes) -> np.ndarray:
        """1 is the hour from midnight, or Monday."""
        if self.part == "hour":
            values = parsed.numbers // _HOUR % 24
        else:
            values = (parsed.numbers // _DAY + _WEEKDAY_OF_1970) % 7
        return np.where(np.isnan(values), MISSING, 1 + values).astype(np.int32)

    def recipe(self) -> dict[str, Any]:
        keys = {key: getattr(self.feature, key) for key in ("zone", "unit", "without_offset")}
        return keys | {"part": self.part}

    def _times(self, column: Cells) -> _Times:
        kind = column.array.type
        everywhere = np.ones(len(column.array), bool)
        if pa.types.is_timestamp(kind):
            is_utc = everywhere if kind.tz else ~everywhere
            return _Times(_seconds_of(column.array), is_utc, is_date=~everywhere)
        if pa.types.is_date(kind):
            midnights = column.array.cast(pa.timestamp("ms"))
            return _Times(_seconds_of(midnights), is_utc=~everywhere, is_date=everywhere)
        if pa.types.is_integer(kind) or pa.types.is_float64(kind) or pa.types.is_decimal(kind):
            return _Times(self._counted(column), is_utc=everywhere, is_date=~everywhere)
        if pa.types.is_string(kind) or pa.types.is_binary(kind):
            return self._written(column)
        raise column.refusal(
            "a time is a timestamp, a date, ISO 8601 text, an integer or a float64"
        )

    def _counted(self, column: Cells) -> np.ndarray:
        """The seconds of numbers that count the feature's `unit`."""
        numbers = cells.numbers(column, self.markers)
        unit = self.feature.unit
        if unit is None:
            problem = "is a number; set the feature's `unit` to s, ms, us or ns"
            column.reject(~np.isnan(numbers), problem)
            return np.full(len(numbers), np.nan)
        seconds = numbers / _PER_SECOND[unit]
        # A date such as 20240308, or a time of our days in a larger unit, would fall into 1970.
        problem = f"is in 1970 if it counts {unit}; check the feature's `unit` and `missing`"
        column.reject((seconds >= 0) & (seconds < 365 * _DAY), problem)
        return seconds

    def _written(self, column: Cells) -> _Times:
        words = pc.ascii_lower(pc.ascii_trim_whitespace(printable(column.array)))
        absent = [*cells.NO_NUMBER, "nat", *(marker.lower() for marker in self.markers)]
        words = pc.if_else(pc.is_in(words, pa.array(absent)), None, words)
        is_number = pc.match_substring_regex(words, cells.NUMBER).fill_null(False)
        counted = self._counted(column.holding(pc.if_else(is_number, words, None)))
        texts = pc.if_else(is_number, None, words)
        written = _iso_times(texts)
        is_unreadable = texts.is_valid().to_numpy(False) & np.isnan(written.seconds)
        column.reject(is_unreadable, "is not a time, written as 2024-03-08T14:30:00+01:00")
        is_counted = is_number.to_numpy(False)
        seconds = np.where(is_counted, counted, written.seconds)
        return _Times(seconds, written.is_utc | is_counted, written.is_date & ~is_counted)


def _as_iso_text(cell: object) -> object:
    return cell.isoformat() if isinstance(cell, datetime.date) else cell


def _seconds_of(timestamps: pa.Array) -> np.ndarray:
    counts = timestamps.view(pa.int64()).fill_null(0).to_numpy()
    seconds = counts // _PER_SECOND[timestamps.type.unit]
    return np.where(timestamps.is_null().to_numpy(False), np.nan, seconds)


def _iso_times(texts: pa.Array) -> _Times:
    """`texts` are in lower case. One that is no time gets NaN.

    Arrow's cast fails for a whole column at one such text, and at times with and without offsets.
    """
    matched = pc.extract_regex(texts, _ISO_8601)
    groups = dict(zip(matched.type.names, matched.flatten(), strict=True))

    def number(name: str) -> np.ndarray:
        digits = pc.utf8_lpad(groups[name].fill_null(""), 1, "0")
        return digits.cast(pa.int64()).to_numpy()

    def equals(name: str, text: str) -> np.ndarray:
        return pc.equal(groups[name], text).fill_null(False).to_numpy(False)

    month, day = number("month"), number("day")
    hour, minute, second = number("hour"), number("minute"), number("second")
    offset_hours, offset_minutes = number("offset_hours"), number("offset_minutes")
    months = (12 * (number("year") - 1970) + month - 1).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    is_valid = (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months)
    is_valid &= (hour < 24) & (minute < 60) & (second < 60)
    is_valid &= (offset_hours < 24) & (offset_minutes < 60)
    offset = np.where(equals("sign", "-"), -1, 1) * (_HOUR * offset_hours + 60 * offset_minutes)
    seconds = _DAY * dates.astype(np.int64) + _HOUR * hour + 60 * minute + second - offset
    return _Times(
        np.where(is_valid, seconds, np.nan), ~equals("offset", ""), is_date=equals("hour", "")
    )


def _utc_offsets(seconds: np.ndarray, zone: zoneinfo.ZoneInfo) -> np.ndarray:
    """How far the zone's clocks are ahead at each of these moments.

    Arrow's `local_timestamp` knows no summer time past the last change that the zone's file lists.
    """

    def ahead_at(moments: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(moments, return_inverse=True)
        local = (datetime.datetime.fromtimestamp(moment, zone) for moment in distinct.tolist())
        offsets = [cast(datetime.timedelta, time.utcoffset()).total_seconds() for time in local]
        return np.array(offsets)[places]

    days, places = np.unique(seconds // _DAY, return_inverse=True)
    at_start, at_end = ahead_at(days * _DAY), ahead_at((days + 1) * _DAY)
    offsets = at_start[places]
    clocks_change = (at_start != at_end)[places]
    offsets[clocks_change] = ahead_at(seconds[clocks_change])
    return offsets
