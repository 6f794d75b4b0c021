"""A made-up log of events without a label, and a retrieval job for it."""

import numpy as np
import pandas as pd

from ctrdist.config.load import check_job, with_key

ITEM_COUNT, GENRES = 60, 3
ITEMS = pd.DataFrame({"item": range(ITEM_COUNT)}).assign(
    genre=lambda x: "g" + (x.item % GENRES).astype(str)
)
HISTORY = {"kind": "sequence", "target": "item", "max_length": 4, "built": {"by": "user"}}
FEATURES = {"user": {}, "item": {}, "genre": {}, "history": HISTORY}
MODELS = ["two_tower", "sasrec", "hstu"]


def walks(day=0, users=60, longest=12, items=ITEM_COUNT):
    """Each user keeps to one genre, and mostly goes on to its next item. Times come in pairs."""
    random = np.random.default_rng(day)
    rows = []
    for user in range(users):
        item = user % GENRES + GENRES * int(random.integers(items // GENRES))
        for step in range(random.integers(3, longest + 1)):
            rows.append({"user": f"u{user}", "item": item, "time": 100 * day + step // 2})
            item = (item + GENRES * random.choice([1, 2], p=[0.9, 0.1])) % items
    return pd.DataFrame(rows)


def event_job(folder, changes=None, run="run", events=None, items=ITEMS):
    """Writes the files, unless the folder has them. `changes` holds dotted keys."""
    folder.mkdir(exist_ok=True)
    if not (folder / "events.csv").exists():
        (walks() if events is None else events).to_csv(folder / "events.csv", index=False)
        items.to_csv(folder / "items.csv", index=False)
    tree = {
        "run_dir": str(folder / run),
        "task": "retrieval",
        "retrieval": {"user": "user", "item": "item", "in_batch": 8, "sampled": 8},
        "data": {
            "train": str(folder / "events.csv"),
            "time": "time",
            "join": {"item": str(folder / "items.csv")},
            "split": {"last_of": "user", "valid": 1},
            "prepared_dir": str(folder / "prepared"),
        },
        "features": FEATURES,
        "model": {"dim": 8, "dropout": 0, "layers": 1},
        "train": {"batch_size": 32, "epochs": 1, "precision": "fp32"},
        "log": {"every_steps": 1},
        "resources": {"cpus_per_worker": 1},
    }
    for key, value in (changes or {}).items():
        tree = with_key(tree, key, value)
    return check_job(tree, "job.yaml")
