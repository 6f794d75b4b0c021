"""`ctrdist demo`."""

from typing import Any

from ctrdist import storage
from ctrdist.api.evaluate import evaluate
from ctrdist.api.export import export
from ctrdist.api.predict import predict
from ctrdist.api.synth import synth
from ctrdist.api.train import train
from ctrdist.base.console import log
from ctrdist.config import recipes

_ROWS = {"train": 200_000, "test": 20_000}


def demo() -> dict[str, Any]:
    """Generates data, trains on two workers, exports and scores, all in `ctrdist-demo/`."""
    folder = storage.absolute("ctrdist-demo")
    for seed, (split, rows) in enumerate(_ROWS.items()):
        if not storage.find(f"{folder}/{split}"):
            synth(f"{folder}/{split}", rows, seed)
    train(recipes.folder() / "demo.yaml")
    export(f"{folder}/run", f"{folder}/bundle", overwrite=True)
    predict(f"{folder}/bundle", f"{folder}/test", f"{folder}/scores.csv", overwrite=True)
    log(f"Wrote a bundle, and its scores for the test rows, to {folder}.")
    return evaluate(f"{folder}/bundle", f"{folder}/test")
