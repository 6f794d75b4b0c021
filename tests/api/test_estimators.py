import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ctrdist
from tests.jobs import make_rows

ONE_THREAD = {"resources": {"cpus_per_worker": 1}}
CANNOT_APPLY = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Repeating a row changes the batches, the buckets and the held-out rows; a weight doesn't."
    ),
    "check_methods_subset_invariance": "It allows 1e-7, which is less than float32's rounding.",
    "check_methods_sample_order_invariance": "It allows 1e-9.",
}
ROWS = pd.DataFrame(make_rows(600))
X, Y = ROWS.drop(columns="label"), ROWS.label.map({0: "skip", 1: "click"})


def classifier(**parameters):
    return ctrdist.Classifier(**{"epochs": 4, "job": ONE_THREAD} | parameters)


@pytest.mark.parametrize("name", ["Classifier", "Regressor"])
def test_scikit_learns_own_checks_pass(name):
    estimator = getattr(ctrdist, name)(epochs=13, job=ONE_THREAD)
    results = check_estimator(estimator, expected_failed_checks=CANNOT_APPLY, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 45


def test_a_frame_of_texts_lists_and_gaps_is_searched_and_pickled():
    search = GridSearchCV(
        classifier(), {"learning_rate": np.array([1e-3, 1e-2])}, cv=2, scoring="roc_auc"
    )
    best = search.fit(X, Y).best_estimator_
    assert search.best_score_ > 0.7 and list(best.classes_) == ["click", "skip"]
    assert best.model_.job.train.lr == search.best_params_["learning_rate"]
    assert best.model_.job.features["tags"].kind == "multi"
    copy = pickle.loads(pickle.dumps(best))
    assert copy.predict_proba(X) == pytest.approx(best.predict_proba(X), abs=1e-6)
    assert copy.predict(X[::-1]).tolist() == best.predict(X).tolist()[::-1]


def test_a_matrix_holds_numbers_unless_a_column_is_named_as_ids():
    random = np.random.default_rng(0)
    x = np.c_[random.integers(8, size=600), random.integers(20, size=600)]
    y = 1000 * (x[:, 0] % 2) + 50.0 * x[:, 1]
    regressor = ctrdist.Regressor(epochs=4, job=ONE_THREAD)
    assert cross_val_score(make_pipeline(StandardScaler(), regressor), x, y, cv=2).min() > 0.8
    features = clone(regressor).set_params(cat_features=[0]).fit(x, y).model_.job.features
    assert [feature.kind for feature in features.values()] == ["categorical", "numeric"]
    with pytest.raises(ValueError, match="X has no column 2"):
        regressor.set_params(cat_features=[2]).fit(x, y)


def test_weights_shift_the_scores_in_any_unit():
    weights = np.where(Y == "skip", 9.0, 1.0)
    plain, weighted, scaled = (
        classifier().fit(X, Y, sample_weight=w, eval_set=(X, Y)).predict_proba(X)[:, 1]
        for w in (None, weights, 1024 * weights)
    )
    assert weighted.mean() > plain.mean() + 0.2 and np.array_equal(weighted, scaled)


@pytest.mark.parametrize("rows", [90, 150])
def test_very_few_rows_still_give_a_trained_model(rows):
    scores = ctrdist.Classifier(job=ONE_THREAD).fit(X[:rows], Y[:rows]).predict_proba(X[200:])[:, 1]
    assert scores.std() > 0.1 and roc_auc_score(Y[200:], scores) > 0.65


def test_categories_one_name_and_a_listed_eval_set_are_understood():
    x = X.assign(price=X.price.fillna(0).round().astype(int).astype("category"))
    job = classifier(epochs=1, cat_features="age").fit(x, Y, eval_set=[(x, Y)]).model_.job
    assert job.features["price"].kind == job.features["age"].kind == "categorical"
    assert job.data.valid and not job.data.split.valid
