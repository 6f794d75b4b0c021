"""Trains the recipes on the public data sets, and prints the table of docs/models.md.

    python -m benchmarks.quality [NAME ...]

Run it where `data/` and `runs/` are. Finished runs are kept: delete one to have it trained again.
"""

import argparse
import tempfile

from ctrdist import api
from ctrdist.base.console import log
from ctrdist.config import recipes
from ctrdist.config.job import Resources
from ctrdist.config.load import load_job
from ctrdist.launch.on_ray.cluster import connected
from ctrdist.metrics.reports import by_task
from ctrdist.prepare.summary import aligned

FRAPPE = "fm deepfm finalmlp dnn wide_deep ipnn opnn pnn dcnv2 dlrm fnn lr deepfm_sharded"
FRAPPE += " autoint xdeepfm masknet"
RECIPES = [f"frappe/{name}" for name in FRAPPE.split()]
RECIPES += ["criteo/sample", "adult/wide_deep", "movielens/deepfm", "ml1m/nfm", "kuairand/esmm"]
RECIPES += [f"beauty/{name}" for name in ("mean", "din", "bst")]
RECIPES += [f"census/{name}" for name in ("shared_bottom", "mmoe", "ple")]
WITH_INT8 = ("frappe/deepfm", "criteo/sample")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=RECIPES, metavar="NAME")
    rows = [["recipe", "metric", "valid", "test", "test, int8", "steps"]]
    with connected(Resources(workers=2)):
        for name in parser.parse_args().names:
            job = load_job(recipes.folder() / f"{name}.yaml", ["resources.workers=2"])
            result, small = api.train(job), None
            if name in WITH_INT8:
                with tempfile.TemporaryDirectory() as bundle:
                    api.export(job.run_dir, bundle, "int8")
                    small = api.evaluate(bundle, job.data.test)
            found = (result["valid"], result["test"], small)
            tasks = (by_task(metrics) if metrics else [] for metrics in found)
            figures = [" ".join(f"{task[job.metric]:.4f}" for task in own) for own in tasks]
            rows.append([name, job.metric, *figures, str(result["steps"])])
            log("  ".join(rows[-1]))
    print(aligned(rows))


if __name__ == "__main__":
    main()
