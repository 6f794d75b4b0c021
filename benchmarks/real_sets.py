"""The real sets of `benchmarks.defaults`, as frames. See "The data" in docs/models.md."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

SAMPLE_ROWS = 7_000
_ADULT = (
    "age workclass fnlwgt education education_num marital_status occupation relationship race sex "
    "capital_gain capital_loss hours_per_week native_country label"
)
_CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


@dataclass(frozen=True)
class RealSet:
    """Both frames have the column `label`, of 0 and 1."""

    train: pd.DataFrame
    test: pd.DataFrame
    whole_number_ids: tuple[str, ...] = ()
    """The trees are told these. ctrdist is not."""

    def sample(self, seed: int) -> "RealSet":
        """Fewer training rows, in their order, and all test rows."""
        return replace(self, train=self.train.sample(SAMPLE_ROWS, random_state=seed).sort_index())


def adult(folder: Path) -> RealSet:
    def read(name: str) -> pd.DataFrame:
        rows = pd.read_csv(folder / name, names=_ADULT.split())
        return rows.assign(label=(rows.label == ">50K").astype(int))

    return RealSet(read("train.csv"), read("valid.csv"))


def kuairand_days(folder: Path, first: int, last: int) -> pd.DataFrame:
    days = [pd.read_parquet(folder / f"day_{day}.parquet") for day in range(first, last + 1)]
    return pd.concat(days, ignore_index=True)


def kuairand(folder: Path) -> RealSet:
    def read(first: int, last: int) -> pd.DataFrame:
        rows = kuairand_days(folder, first, last).drop(columns=["long_view", "is_like"])
        return rows.rename(columns={"is_click": "label"})

    return RealSet(read(1, 10), read(11, 12), ("user_id", "video_id", "author_id", "tab"))


def census(folder: Path) -> RealSet:
    def read(name: str) -> pd.DataFrame:
        rows = pd.read_parquet(folder / name).drop(columns="never_married")
        return rows.rename(columns={"high_income": "label"})

    codes = ("industry_code", "occupation_code", "self_employed", "veteran_benefits")
    return RealSet(read("train.parquet"), read("valid.parquet"), codes)


def criteo(folder: Path) -> RealSet:
    def read(name: str) -> pd.DataFrame:
        return pd.read_csv(
            folder / name, sep="\t", names=_CRITEO, dtype=dict.fromkeys(_CRITEO[14:], str)
        )

    return RealSet(read("train.tsv.gz"), read("test.tsv"))


def frappe(folder: Path) -> RealSet:
    train, test = pd.read_csv(folder / "train.csv"), pd.read_csv(folder / "test.csv")
    return RealSet(train, test, tuple(train.columns.drop("label")))


def ml1m(folder: Path) -> RealSet:
    train, test = pd.read_csv(folder / "train.csv"), pd.read_csv(folder / "test.csv")
    return RealSet(train, test, ("user", "item", "occupation"))


SETS: dict[str, Callable[[Path], RealSet]] = {
    read.__name__: read for read in (adult, kuairand, census, criteo, frappe, ml1m)
}
"""Each reads the folder of its name."""
