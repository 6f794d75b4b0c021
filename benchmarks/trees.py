"""LightGBM and CatBoost with their own defaults, told which columns are ids.

Both hold out a tenth of the training rows, and keep the number of trees that is best on it.
"""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from benchmarks.real_sets import RealSet

_MOST_TREES = 1000
_PATIENCE = 50


def catboost_scores(rows: RealSet, seed: int, threads: int) -> np.ndarray:
    """With seed 0 it grows all 1,000 trees of its default, so that its time is that default's."""
    import catboost

    train, test, ids = _readable(rows)
    train, test = (frame.fillna(dict.fromkeys(ids, "")) for frame in (train, test))
    x, valid_x, y, valid_y = _split(train, rows, seed)
    model = catboost.CatBoostClassifier(
        cat_features=ids,
        random_seed=seed,
        thread_count=threads,
        verbose=False,
        allow_writing_files=False,
    )
    model.fit(x, y, eval_set=(valid_x, valid_y), early_stopping_rounds=_PATIENCE if seed else None)
    return model.predict_proba(test)[:, 1]


def lightgbm_scores(rows: RealSet, seed: int, threads: int) -> np.ndarray:
    import lightgbm

    train, test, ids = _readable(rows)
    train = train.astype(dict.fromkeys(ids, "category"))
    for name in ids:
        known = test[name].where(test[name].isin(train[name].cat.categories))
        test[name] = known.astype(train[name].dtype)
    x, valid_x, y, valid_y = _split(train, rows, seed)
    model = lightgbm.train(
        {"objective": "binary", "seed": seed, "num_threads": threads, "verbose": -1},
        lightgbm.Dataset(x, y),
        _MOST_TREES,
        valid_sets=[lightgbm.Dataset(valid_x, valid_y)],
        callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False)],
    )
    return model.predict(test)


def _readable(rows: RealSet) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The inputs of both splits, and the names of the ids. Trees can't read a column of lists."""
    first = rows.train.iloc[0]
    inputs = [name for name in first.index.drop("label") if np.isscalar(first[name])]
    texts = [name for name in inputs if pd.api.types.is_string_dtype(rows.train[name].dtype)]
    ids = [*texts, *rows.whole_number_ids]
    types = {name: "str" if name in ids else "float" for name in inputs}
    return rows.train[inputs].astype(types), rows.test[inputs].astype(types), ids


def _split(train: pd.DataFrame, rows: RealSet, seed: int) -> list[pd.DataFrame]:
    return train_test_split(train, rows.train.label.astype(int), test_size=0.1, random_state=seed)
