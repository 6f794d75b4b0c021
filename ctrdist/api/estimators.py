"""`ctrdist.Classifier` and `ctrdist.Regressor`: `ctrdist.fit` behind scikit-learn's interface."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from ctrdist.api.fit import fit
from ctrdist.config.load import JobSource, Tree, merge, read_tree, with_key

_LABEL, _WEIGHT = "ctrdist_label", "ctrdist_weight"
_NUMBER = {"kind": "numeric", "buckets": "ranked"}
_ID = {"kind": "categorical"}


class _Estimator(BaseEstimator):
    """A parameter that is None keeps the default of `ctrdist.fit`.

    Args:
        model, dim, epochs, batch_size, learning_rate: The job's `model.name`, `model.dim`,
            `train.epochs`, `train.batch_size` and `train.lr`.
        cat_features: The names or positions of columns that hold ids.
        features, job: As in `ctrdist.fit`. The other parameters override `job`.
        random_state: Seeds the held-out rows and the training.
    """

    _task: ClassVar[str]

    def __init__(
        self,
        *,
        model: str | None = None,
        dim: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        cat_features: Sequence[str | int] | None = None,
        features: Mapping[str, Mapping[str, Any] | None] | None = None,
        job: JobSource | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.model = model
        self.dim = dim
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.cat_features = cat_features
        self.features = features
        self.job = job
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, eval_set: Sequence[Any] | None = None
    ) -> Self:
        """`eval_set` is `(X, y)`: validation rows, in place of a share of the training rows."""
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        rows = self._rows(X, reset=True)
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_consistent_length(rows, y)
        weights = None if sample_weight is None else _weights(sample_weight, len(y))
        self._learn_labels(y, weights)
        train = rows.assign(**{_LABEL: self._labels(y)})
        valid = None
        if eval_set is not None:
            is_listed = len(eval_set) == 1  # as XGBoost and LightGBM take it
            valid_x, valid_y = eval_set[0] if is_listed else eval_set
            valid = self._rows(valid_x).assign(**{_LABEL: self._labels(column_or_1d(valid_y))})
        job = self._job()
        if weights is not None:
            train[_WEIGHT] = weights
            job = with_key(job, "data.weight", _WEIGHT)
            if valid is not None:
                valid[_WEIGHT] = 1.0
        features = self._named_ids(rows) | dict(self.features or {})
        is_numeric = rows.dtypes.map(pd.api.types.is_numeric_dtype).all()
        if is_numeric and not hasattr(self, "feature_names_in_") and "features" not in job:
            # A matrix has no names or types to tell ids by, so its columns are numbers.
            job = merge({"features": dict.fromkeys(rows.columns, _NUMBER)}, job)
        self.model_ = fit(train, label=_LABEL, valid=valid, job=job, features=features)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def _learn_labels(self, y: np.ndarray, weights: np.ndarray | None) -> None:
        pass

    def _labels(self, y: np.ndarray) -> np.ndarray:
        return y.astype(float)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        return self.model_.predict(self._rows(X)).astype(float)

    def _rows(self, X: Any, reset: bool = False) -> pd.DataFrame:
        """Columns go by their position, as everywhere in scikit-learn."""
        if _is_frame(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = X if isinstance(X, pd.DataFrame) else X.to_pandas()
        else:
            array = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite="allow-nan")
            frame = pd.DataFrame(array).infer_objects()
        return frame.set_axis(self._columns(), axis=1).reset_index(drop=True)

    def _columns(self) -> list[str]:
        unnamed = (f"x{position}" for position in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", unnamed))

    def _named_ids(self, rows: pd.DataFrame) -> dict[Any, Any]:
        """Those of `cat_features`, and whole numbers that the frame holds as categories."""
        columns = self._columns()
        by_name_or_position = dict(enumerate(columns)) | {name: name for name in columns}
        named = (
            []
            if self.cat_features is None
            else np.atleast_1d(np.array(self.cat_features, object)).tolist()
        )
        for name in rows.select_dtypes("category"):
            if pd.api.types.is_integer_dtype(rows[name].cat.categories):
                named.append(name)
        unknown = [column for column in named if column not in by_name_or_position]
        if unknown:
            raise ValueError(f"cat_features: X has no column {unknown[0]!r}")
        return {by_name_or_position[column]: _ID for column in named}

    def _job(self) -> Tree:
        job = {} if self.job is None else read_tree(self.job)
        job = merge({"task": self._task}, job)
        job.pop("run_dir", None)  # each clone needs a folder of its own
        seed = self.random_state
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31 - 1)
        keys = {
            "model.name": self.model,
            "model.dim": self.dim,
            "train.epochs": self.epochs,
            "train.batch_size": self.batch_size,
            "train.lr": self.learning_rate,
            "train.seed": seed,
            "data.split.seed": seed,
        }
        for key, value in keys.items():
            if value is not None:  # a search may draw NumPy's numbers
                job = with_key(job, key, np.asarray(value).item())
        return job


class Classifier(ClassifierMixin, _Estimator):
    """Predicts which of two classes a row has. See docs/python.md for the parameters."""

    _task = "binary"

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, 2], in the order of `classes_`."""
        scores = self._scores(X)
        return np.column_stack([1 - scores, scores])

    def predict(self, X: Any) -> np.ndarray:
        likelier = self.predict_proba(X).argmax(1)
        return self.classes_[likelier]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _learn_labels(self, y: np.ndarray, weights: np.ndarray | None) -> None:
        check_classification_targets(y)
        kind = type_of_target(y, input_name="y")
        if kind != "binary":
            raise ValueError(
                f"Only binary classification is supported. The type of the target is {kind}; wrap "
                "the classifier in sklearn.multiclass.OneVsRestClassifier"
            )
        self.classes_ = np.unique(y)
        counted = y if weights is None else y[weights > 0]
        if len(np.unique(counted)) < 2:
            raise ValueError(
                "the rows that count have only one class, so there is nothing to learn"
            )

    def _labels(self, y: np.ndarray) -> np.ndarray:
        if not np.isin(y, self.classes_).all():
            raise ValueError(f"eval_set has a class other than {self.classes_.tolist()}")
        return (y == self.classes_[1]).astype(np.int8)


class Regressor(RegressorMixin, _Estimator):
    """Predicts a number. See docs/python.md for the parameters."""

    _task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        return self._scores(X)


def _is_frame(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) or hasattr(X, "to_pandas")


def _weights(sample_weight: Any, rows: int) -> np.ndarray:
    """With a mean of 1, so that their unit doesn't change the learning rates."""
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has the shape {weights.shape}, but X has {rows} rows")
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight can't be negative, and the weights can't all be zero")
    return weights / weights.mean()
