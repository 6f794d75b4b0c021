"""A made-up log with three side tables, a job for it, and its wide rows by a plain double loop."""

import numpy as np
import pandas as pd

from ctrdist.config.load import check_job, with_key
from ctrdist.prepare.engine import in_process
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.joining.parts import shuffle_here
from ctrdist.prepare.joining.plan import plan_of
from ctrdist.prepare.joining.run import Joining
from ctrdist.prepare.preparation import Preparation

LENGTH = 3
FEATURES = {
    "user": {},
    "item": {},
    "age": {"kind": "numeric"},
    "category": {},
    "tags": {"kind": "multi"},
    "stock": {"kind": "numeric"},
    "history": {
        "kind": "sequence",
        "target": "item",
        "max_length": LENGTH,
        "built": {"by": "user", "where": "click"},
    },
    "categories": {"kind": "sequence", "target": "category", "beside": "history"},
}
JOINED = ["age", "category", "tags", "stock", "history", "categories"]
USERS = [{"user": f"u{i}", "age": 20.5 + i} for i in range(30)]
ITEMS = [{"item": i, "category": f"c{i % 3}", "tags": f"t{i % 2}|t{i % 5 + 2}"} for i in range(18)]
"""The log also has users and items past these."""
SHOPS = [
    {"shop": f"s{shop}", "time": time, "stock": 10.0 * shop + time % 9}
    for shop in range(3)
    for time in (shop, 4, 7, 150)
]


def events_of_day(day, requests=150, size=4):
    """A request's rows have one user and one time. Users prefer one category."""
    random = np.random.default_rng(day)
    rows = []
    for request in range(requests):
        user, time = int(random.integers(32)), 100 * day + int(random.integers(100))
        for item in random.choice(20, size, replace=False).tolist():
            click = int(random.logistic() < 2 * (user % 3 == item % 3) - 1 + (item % 2))
            keys = {"request": f"{day}-{request}", "user": f"u{user}", "item": item}
            rows.append(keys | {"shop": f"s{item % 4}", "time": time, "click": click})
    return rows


def log_job(folder, events, changes=None, run="run", sides=(USERS, ITEMS, SHOPS)):
    """Writes the files, unless the folder has them. `changes` holds dotted keys."""
    folder.mkdir(exist_ok=True)
    for name, rows in zip(("events", "user", "item", "shop"), (events, *sides), strict=True):
        if not (folder / f"{name}.csv").exists():
            pd.DataFrame(rows, dtype=object).to_csv(folder / f"{name}.csv", index=False)
    tree = {
        "run_dir": str(folder / run),
        "data": {
            "train": str(folder / "events.csv"),
            "label": "click",
            "time": "time",
            "join": {key: str(folder / f"{key}.csv") for key in ("user", "item", "shop")},
        },
        "features": FEATURES,
        "model": {"name": "deepfm", "dim": 4, "init_std": 0.1, "mlp": {"widths": [8]}},
        "train": {"batch_size": 64, "epochs": 1, "precision": "fp32", "lr": 0.01},
        "tables": {"lr": 0.05},
        "resources": {"cpus_per_worker": 1},
    }
    for key, value in (changes or {}).items():
        tree = with_key(tree, key, value)
    return check_job(tree, "job.yaml")


def wide(rows, log, sides=(USERS, ITEMS, SHOPS)):
    """A row without a time comes after all others."""
    users, items, shops = sides

    def row_of(table, key, event):
        now = event.get("time", np.inf)
        earlier = [r for r in table if r[key] == event[key] and r.get("time", -np.inf) < now]
        return max(earlier, key=lambda row: row.get("time", 0), default={})

    result = []
    for row in rows:
        clicks = [
            event
            for event in sorted(log, key=lambda event: event["time"])
            if event["click"]
            and event["item"] is not None
            and event["user"] is not None
            and event["user"] == row["user"]
            and event["time"] < row.get("time", np.inf)
        ][-LENGTH:]
        tags = row_of(items, "item", row).get("tags")
        joined = {
            "age": row_of(users, "user", row).get("age"),
            "category": row_of(items, "item", row).get("category"),
            "tags": tags and tags.split("|"),
            "stock": row_of(shops, "shop", row).get("stock"),
            "history": [str(event["item"]) for event in clicks],
            "categories": [row_of(items, "item", event).get("category") for event in clicks],
        }
        result.append(joined | row)
    return result


def joined_rows(job, engine=in_process, shuffle=shuffle_here):
    """What joining gives the encoder, with each row's split as a number."""
    preparation = Preparation(job)
    plan = plan_of(job, preparation.files, preparation.side_files)
    log = Joining(plan, PreparedFolder(preparation.uri), engine, shuffle).run(
        preparation.files, None
    )
    chunks = [piece.chunks[0] for group in log.groups for piece in group.pieces("rows")]
    return [
        row | {"split": int(split)}
        for chunk in chunks
        for row, split in zip(chunk.content.to_pylist(), chunk.notes.splits, strict=True)
    ]


def joined_cells(rows):
    return [{name: row[name] for name in JOINED} for row in rows]
