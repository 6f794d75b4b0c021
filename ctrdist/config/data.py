"""The `data` section: where the rows are, how to read them and how to split them."""

import codecs
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from ctrdist.config.section import Affects, Names, Place, Places, Section, Texts


def seconds(value: Any) -> Any:
    """Converts a date, or its ISO 8601 text, to Unix seconds. Returns anything else unchanged."""
    if isinstance(value, str) and "-" in value[1:]:
        value = datetime.fromisoformat(value)
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return value


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
        codecs.getincrementaldecoder(name)
    except LookupError:
        raise ValueError("is no text encoding; try windows-1252, utf-16 or shift_jis") from None
    return name


Moment = Annotated[float, BeforeValidator(seconds)]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
TABLE_FORMATS = ("parquet", "orc", "feather")
"""The formats that store typed columns. A file's first bytes name them."""


def _without_removed(tables: Any) -> Any:
    """`data.join.KEY=null` removes an inherited side table."""
    if not isinstance(tables, dict):
        return tables
    return {key: places for key, places in tables.items() if places is not None} or None


SidePlaces = Annotated[dict[str, Places] | None, BeforeValidator(_without_removed), Affects.FILES]


class Split(Section):
    affects = Affects.ROWS

    valid: float = Field(default=0, ge=0)
    """The fraction of `data.train`'s rows held out for validation. With `last_of`, or a count."""
    test: float = Field(default=0, ge=0)
    """The same for testing."""
    seed: NonNegativeInt = 0
    """Seeds the split and the down-sampling of negatives."""
    column: str | None = None
    """Split by the time in this column (numbers, or ISO 8601) instead of at random."""
    valid_from: Moment | None = None
    """Rows from this time on are for validation. A date is converted to Unix seconds, in UTC."""
    test_from: Moment | None = None
    """Rows from this time on are for testing."""
    last_of: str | None = None
    """Hold out the newest events of each value of this column, such as each user's."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        by_time = self.valid_from is not None or self.test_from is not None
        if by_time != (self.column is not None):
            raise ValueError("a split by time needs `column`, and `valid_from` or `test_from`")
        if by_time and (self.valid or self.test or self.last_of):
            raise ValueError("split by time or by shares, not both")
        sizes = (self.valid, self.test)
        if self.last_of and any(size > 1 and size % 1 for size in sizes):
            raise ValueError("with `last_of`, give a whole number of events, or a fraction below 1")
        if sum(size for size in sizes if size < 1 or not self.last_of) >= 1:
            raise ValueError("`valid` and `test` leave no rows to train on")
        if self.valid_from and self.test_from and self.valid_from >= self.test_from:
            raise ValueError("`valid_from` must come before `test_from`")
        return self

    def makes(self, split: str) -> bool:
        return bool(getattr(self, split)) or getattr(self, f"{split}_from") is not None


class Data(Section):
    affects = Affects.ROWS

    train: Annotated[Places, Affects.FILES] = ()
    """Required. The training data: a file, folder, glob or URI, or a list of them."""
    valid: Annotated[Places | None, Affects.FILES] = None
    """The validation data, given like `data.train`."""
    test: Annotated[Places | None, Affects.FILES] = None
    """The test data, which is evaluated once, after training."""
    split: Split = Split()
    join: SidePlaces = None
    """[Side tables](logs.md#side-tables), by their key column: `{user: users.csv}`."""
    time: str | None = None
    """The column that orders the events, in numbers or ISO 8601."""
    group: str | None = None
    """The column whose equal values mark the rows that are [ranked together](ranking.md)."""
    format: Literal["auto", "csv", "jsonl", "libsvm", "libffm", "parquet", "orc", "feather"] = (
        "auto"
    )
    """`csv` is any delimited text. `auto` goes by each file's content. `predict` obeys it too."""
    encoding: Encoding | None = None
    """The encoding of all text files, such as `windows-1252` or `utf-16`. By default UTF-8."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """The column delimiter. By default it is detected: tab, comma, semicolon or vertical bar."""
    header: bool | None = None
    """Whether a line of delimited text names the columns. By default each file decides."""
    quoting: bool | None = None
    """Whether `"` encloses values, or is plain text. By default each file decides."""
    columns: Names | None = None
    """The names of the columns of files without a header. `C1..C26` stands for 26 names."""
    missing: Annotated[Texts, Affects.ENCODING] = ()
    """Values that mean "missing", besides the empty one. The default of a feature's `missing`."""
    label: str = "label"
    """The column to predict. For several, see `tasks`."""
    positive: Texts | None = None
    """The label that means a click. Not needed for 0/1, −1/1, true/false, yes/no or rates."""
    negative: Texts | None = None
    """The label value that means no click. By default, any value other than `positive`."""
    weight: str | None = None
    """A column of row weights, for the loss and the metrics."""
    keep_negatives: float = Field(default=1, gt=0, le=1)
    """Keep this fraction of negative training rows. Scores are corrected to true probabilities."""
    max_bad_share: float = Field(default=0, ge=0, lt=1)
    """The fraction of rows that may be bad. They are skipped, counted and listed in a file."""
    prepared_dir: Annotated[Place | None, Affects.FILES] = None
    """The folder for prepared data, which several runs can share. By default inside `run_dir`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for split in ("valid", "test"):
            if getattr(self, split) and self.split.makes(split):
                raise ValueError(f"`{split}` names files, so `split` can't make that split too")
        if self.negative and not self.positive:
            raise ValueError("`negative` needs `positive`")
        return self

    @property
    def splits(self) -> list[str]:
        held_out = [
            split for split in ("valid", "test") if getattr(self, split) or self.split.makes(split)
        ]
        return ["train", *held_out]

    def for_scoring(self) -> Self:
        """For rows to score, which may be text even if the training rows were Parquet."""
        return self.model_copy(update={"format": "auto"}) if self.format in TABLE_FORMATS else self
