"""`kind: numeric`: one number in each cell. It is scaled, or with `buckets` it becomes an id."""

import functools
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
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
from ctrdist.features import buckets
from ctrdist.features.cells import Cells, NumberSyntax
from ctrdist.features.field_encoder import CellWriter, FieldEncoder, Fitted
from ctrdist.features.numeric import Scaling, scaled
from ctrdist.features.parsed import Numbers
from ctrdist.features.stacks import StackedBuckets, StackedNumber, Stacks
from ctrdist.features.vocabulary import MISSING

BucketCount = Annotated[int, pydantic.Field(ge=2, le=500)]
_RANKED_BUCKETS = 64
_FRACTIONS = (float, np.floating, Decimal)


class Numeric(Feature):
    holds_numbers = True

    missing: MissingKey = None
    scale: Literal["log", "standard", "none"] = "log"
    """Scales x to sign(x)·ln(1 + |x|), to mean 0 and variance 1, or not at all. Missing is 0."""
    buckets: Literal["ranked", "log_squared"] | BucketCount | tuple[float, ...] | None = None
    """Buckets: [`ranked`](features.md#numbers), by ⌊ln²x⌋, N quantiles or boundaries."""
    decimal: Literal[","] | None = None
    """With `","`, text such as `1.348,50` is the number 1348.5. By default the mark is a point."""
    dim: DimKey = None
    train_only: TrainOnlyKey = False

    @pydantic.model_validator(mode="after")
    def _buckets_fit(self) -> Self:
        if self.buckets is None and (self.dim or self.train_only):
            raise ValueError("`dim` and `train_only` apply to a number only if it has `buckets`")
        if isinstance(self.buckets, tuple) and list(self.buckets) != sorted(set(self.buckets)):
            raise ValueError("`buckets` must rise")
        return self

    def fields(self, name: str) -> list[Field]:
        has_rank = self.buckets == "ranked" and not self.train_only
        return [
            Field(
                field_name,
                column,
                self,
                table=None if self.buckets is None else field_name,
                has_rank=has_rank,
            )
            for field_name, column in self.field_columns(name)
        ]

    def usual_markers(self, job: JobMarkers) -> Markers:
        return job.numbers

    def encoder_class(self) -> type["_NumberEncoder"]:
        return ScaledEncoder if self.buckets is None else BucketEncoder


class _NumberEncoder(FieldEncoder[Numeric, Numbers]):
    @functools.cached_property
    def syntax(self) -> NumberSyntax:
        return NumberSyntax(self.markers, has_comma=self.feature.decimal == ",")

    def read_cells(self, column: Cells) -> Numbers:
        return Numbers(self.syntax.read(column))

    def uniform(self, column: Cells) -> pa.Array:
        return pa.array(self.syntax.read(column), from_pandas=True)

    def cell_writer(self) -> CellWriter | None:
        """Beside text, the float 1.348 would become text whose point marks the thousands."""
        return self._with_comma if self.syntax.has_comma else None

    def recipe(self) -> dict[str, Any]:
        return {"decimal": self.feature.decimal}

    def _with_comma(self, cell: object) -> object:
        return self.syntax.text(float(cell)) if isinstance(cell, _FRACTIONS) else cell


class ScaledEncoder(_NumberEncoder):
    @functools.cached_property
    def scaling(self) -> Scaling:
        mean, deviation = self.state.fitted.get(self._moments_name, (0, 1))
        return Scaling(float(mean), float(deviation), is_log=self.feature.scale == "log")

    @property
    def takes_logarithm(self) -> bool:
        return self.scaling.is_log

    def fitter(self) -> "_Moments | None":
        if self.feature.scale != "standard" or self._moments_name in self.state.fitted:
            return None
        return _Moments(self._moments_name)

    def dense(self, parsed: Numbers) -> np.ndarray:
        numbers = parsed.numbers
        if self.feature.scale == "standard":
            numbers = (numbers - self.scaling.mean) / self.scaling.deviation
        return scaled(numbers, self.scaling.is_log)

    def join(self, stacks: Stacks) -> None:
        stacks.numbers.append(StackedNumber(self.field, self.syntax, self.scaling))

    def recipe(self) -> dict[str, Any]:
        mean, deviation, is_log = self.scaling
        return super().recipe() | {"log": is_log, "mean": mean, "deviation": deviation}

    @property
    def _moments_name(self) -> str:
        return f"moments/{self.field.name}"


class BucketEncoder(_NumberEncoder):
    @functools.cached_property
    def bounds(self) -> np.ndarray:
        if self.feature.buckets == "log_squared":
            return buckets.log_squared_bounds()
        if isinstance(self.feature.buckets, tuple):
            return np.array(self.feature.buckets)
        return self.state.fitted[self._bounds_name]

    @functools.cached_property
    def ranks(self) -> np.ndarray | None:
        return buckets.ranks(len(self.bounds) + 1) if self.field.has_rank else None

    def fitter(self) -> "_Quantiles | None":
        if self._bounds_name in self.state.fitted:
            return None
        if self.feature.buckets == "ranked":
            return _BalancedQuantiles(self._bounds_name, _RANKED_BUCKETS)
        if isinstance(self.feature.buckets, int):
            return _Quantiles(self._bounds_name, self.feature.buckets)
        return None

    @property
    def table_rows(self) -> int:
        """Until the quantiles are fitted, the most that they can need."""
        quantiles = self.fitter()
        return 1 + (quantiles.count if quantiles else len(self.bounds) + 1)

    def ids(self, parsed: Numbers) -> np.ndarray:
        numbers = buckets.snapped(parsed.numbers, self.bounds) if self._snaps else parsed.numbers
        ids = 1 + np.searchsorted(self.bounds, numbers, "right")
        return np.where(np.isnan(numbers), MISSING, ids).astype(np.int32)

    def dense(self, parsed: Numbers) -> np.ndarray:
        assert self.ranks is not None
        return self.ranks[self.ids(parsed)]

    def join(self, stacks: Stacks) -> None:
        stacks.buckets.append(
            StackedBuckets(self.field, self.syntax, self.bounds, self._snaps, self.ranks)
        )

    def recipe(self) -> dict[str, Any]:
        recipe = super().recipe() | {"bounds": self.bounds.tolist(), "snaps": self._snaps}
        return recipe if self.ranks is None else recipe | {"ranks": self.ranks.tolist()}

    @property
    def _snaps(self) -> bool:
        return self.feature.buckets != "log_squared"

    @property
    def _bounds_name(self) -> str:
        return f"bounds/{self.field.name}"


@dataclass(frozen=True)
class _Sampling:
    """Fits the state of this name on an evenly spaced sample of the numbers."""

    name: str

    def observed(self, parsed: Numbers, training: np.ndarray) -> np.ndarray:
        return parsed.numbers[training & ~np.isnan(parsed.numbers)]

    def summary(self, observed: np.ndarray, stride: int) -> list[float]:
        return observed[::stride].tolist()


class _Moments(_Sampling):
    def fitted(self, summaries: list[float]) -> Fitted:
        sample = _sorted(summaries)
        return {self.name: np.array([sample.mean(), sample.std() or 1])}


@dataclass(frozen=True)
class _Quantiles(_Sampling):
    count: int

    def fitted(self, summaries: list[float]) -> Fitted:
        sample = _sorted(summaries)
        bounds = sample[np.arange(1, self.count) * len(sample) // self.count]
        tied = bounds[1:][bounds[1:] == bounds[:-1]]  # a repeated boundary gets its own bucket
        return {self.name: np.union1d(bounds, np.nextafter(tied, np.inf))}


class _BalancedQuantiles(_Quantiles):
    def fitted(self, summaries: list[float]) -> Fitted:
        return {self.name: buckets.balanced_bounds(_sorted(summaries), self.count)}


def _sorted(sample: list[float]) -> np.ndarray:
    """Adding 0 turns −0 into 0. Which of the two a sort puts first depends on the CPU."""
    return np.sort(sample or [0.0]) + 0.0
