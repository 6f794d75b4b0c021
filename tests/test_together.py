"""Jobs drawn from many features at once go through a day of their life, and all doors agree."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

import ctrdist
from ctrdist import api, cli
from tests.serve.served import served, switch

FEATURES = {
    "page": {"hash_size": 50},
    "price": {"kind": "numeric"},
    "age": {"kind": "numeric", "buckets": 8},
    "tags": {"kind": "multi", "pooling": "mean"},
    "history": {"kind": "sequence", "target": "item", "max_length": 3},
    "image": {"kind": "vector"},
    "position": {"train_only": True},
    "pair": {"kind": "cross", "columns": ["user", "item"], "hash_size": 500},
}
TASKS = {
    "click": {},
    "bought": {"after": "click"},
    "seconds": {"kind": "regression"},
}
TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "int8": 2e-2}


@dataclass(frozen=True)
class Drawn:
    features: frozenset[str]
    labels: str
    """`tasks`, `sampled negatives` or `clicks`."""
    weighted: bool
    calibrated: bool
    dtype: str


def day(number, count):
    """Users come and go from day to day, and a purchase is only logged after a click."""
    random = np.random.default_rng(number)
    user, item = random.integers(number, number + 20, count), random.integers(12, size=count)
    position, price = random.integers(4, size=count), random.lognormal(size=count).round(3)
    click = random.logistic(size=count) < user % 2 - 0.8 * (item % 3) - 0.5 * position
    return pd.DataFrame(
        {
            "user": [f"u{i}" for i in user],
            "item": item,
            "page": random.integers(10**6, size=count),
            "price": np.where(random.random(count) < 0.9, price, np.nan),
            "age": random.integers(15, 70, count),
            "tags": [[f"t{i}" for i in range(n)] for n in random.integers(3, size=count)],
            "history": [random.integers(1, 12, n).tolist() for n in random.integers(6, size=count)],
            "image": random.normal(size=(count, 2)).round(3).tolist(),
            "position": position,
            "weight": random.choice([0.5, 2.0], count),
            "click": click.astype(int),
            "bought": np.where(click, random.random(count) < 0.3 + 0.4 * (item % 2), np.nan),
            "seconds": (100 + 300 * click * random.random(count)).round(1),
        }
    )


def job_of(drawn, folder):
    job = {
        "run_dir": folder / "first",
        "data": {"train": folder / "day_1.parquet", "weight": "weight" if drawn.weighted else None},
        "features": {"user": {"expire_after": 1}, "item": {}}
        | {name: own for name, own in FEATURES.items() if name in drawn.features},
        "resources": {"cpus_per_worker": 1},
    }
    if drawn.labels == "tasks":
        return job | {"tasks": TASKS, "model": {"name": "mmoe", "experts": 2}}
    kept = 0.4 if drawn.labels == "sampled negatives" else 1
    job["data"] |= {"label": "click", "keep_negatives": kept}
    return job


def by_task(scores):
    return np.array(list(scores.values()) if isinstance(scores, dict) else [scores], float)


def run(*words):
    assert cli.main(list(map(str, words))) == 0


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    """One process serves each drawn bundle in turn. Gives a function that scores with one."""
    (link := tmp_path_factory.mktemp("served") / "current").symlink_to(trained / "bundle")
    loaded = []
    with served(link) as process:

        def score(bundle, rows):
            switch(link, bundle)
            loaded.append(bundle)
            process.wait_for("loaded", len(loaded))
            answer = process.session.post(f"{process.url}/score", json={"rows": rows})
            switch(link, trained / "bundle")
            loaded.append(trained)
            process.wait_for("loaded", len(loaded))
            return answer.json()["scores"]

        yield score


@settings(
    max_examples=4, phases=[Phase.explicit, Phase.generate], suppress_health_check=list(HealthCheck)
)
@given(
    st.builds(
        Drawn,
        st.frozensets(st.sampled_from(list(FEATURES))),
        st.sampled_from(["tasks", "sampled negatives", "clicks"]),
        st.booleans(),
        st.booleans(),
        st.sampled_from(list(TOLERANCES)),
    )
)
@example(Drawn(frozenset(FEATURES), "tasks", weighted=True, calibrated=True, dtype="int8"))
@example(Drawn(frozenset(FEATURES), "sampled negatives", True, calibrated=False, dtype="fp16"))
def test_a_drawn_job_trains_updates_and_scores_alike_through_every_door(server, drawn):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        days = {"day_1": day(1, 3000), "day_2": day(2, 3000), "fresh": day(0, 4000)}
        days |= {"later": (later := day(3, 20_000)), "few": later[:30]}
        for name, rows in days.items():
            rows.to_parquet(folder / f"{name}.parquet")
        api.train(job_of(drawn, folder))
        calibrate = folder / "fresh.parquet" if drawn.calibrated else None
        api.export(folder / "first", folder / "base", drawn.dtype, calibrate=calibrate)
        run("update", folder / "first", folder / "day_2.parquet", folder / "second")
        run("export", folder / "second", folder / "delta", "--since", folder / "base")
        run("patch", folder / "base", folder / "delta", bundle := folder / "bundle")
        run("predict", bundle, folder / "few.parquet", folder / "scores.csv")

        model, records = ctrdist.load(bundle), json.loads(later[:30].to_json(orient="records"))
        all_scores = by_task(model.predictor.predict(later))
        scores = pytest.approx(all_scores[:, :30], rel=1e-4, abs=1e-6)
        assert by_task(model.predictor.predict(records)) == scores
        assert scores == pd.read_csv(folder / "scores.csv").to_numpy().T
        assert by_task(server(bundle, records)) == scores
        if not drawn.calibrated:
            exact = by_task(ctrdist.load(folder / "second").predictor.predict(later))
            tolerance = TOLERANCES[drawn.dtype]
            assert all_scores == pytest.approx(exact, rel=tolerance, abs=tolerance)
        labels = later[list(TASKS)[: len(all_scores)]].fillna(0).mean().to_numpy()
        # Chance acts on the rows that trained, calibrated and now test the model.
        variances = later[list(TASKS)[: len(labels)]].fillna(0).var().to_numpy()
        chances = sum(1 / len(days[name]) for name in ("day_1", "day_2", "fresh", "later"))
        errors = np.sqrt(variances * chances)
        assert (np.abs(all_scores.mean(1) - labels) < 4 * errors).all()
        assert model.evaluate(later)["auc"] > 0.64
