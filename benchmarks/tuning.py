"""Runs the search of jobs/frappe/search.yaml, kills it half-way, and starts it again.

python -m benchmarks.tuning
"""

import tempfile

from ctrdist.config import recipes
from ctrdist.config.load import load_job
from ctrdist.launch import trials
from tests.launch.on_ray.commands import Command


def main() -> None:
    with tempfile.TemporaryDirectory() as run:
        path, override = recipes.folder() / "frappe/search.yaml", f"run_dir={run}"
        job = load_job(path, [override])
        with Command("tune", path, override) as first:
            first.until_step(f"{run}/trials/4", 60)
            first.process.kill()
            assert first.left_behind() == []
        with Command("tune", path, override) as second:
            assert second.end(3600) == 0, second.said
        found = trials.conclude(job)
    start = next(trial for trial in found if trial["trial"] == 0)
    for trial in found:
        print(trial["trial"], trial["outcome"], trial["values"])
    assert len(found) == 8 and found[0]["auc"] > start["auc"]


if __name__ == "__main__":
    main()
