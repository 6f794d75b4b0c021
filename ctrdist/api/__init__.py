"""A function for each command, each in the module of its name.

They raise `JobError` if the job or the data is wrong, and `RunError` if the machines fail it.
Each imports what it needs when it is called, so `ctrdist --help` loads no torch, and scoring loads
no Ray or TorchRec.
"""

from ctrdist.api.compare import compare
from ctrdist.api.demo import demo
from ctrdist.api.evaluate import evaluate
from ctrdist.api.explain import explain
from ctrdist.api.export import export
from ctrdist.api.init import init
from ctrdist.api.patch import patch
from ctrdist.api.plan import plan
from ctrdist.api.predict import predict
from ctrdist.api.prepare import prepare
from ctrdist.api.recipes import recipes
from ctrdist.api.recommend import recommend
from ctrdist.api.report import report
from ctrdist.api.serve import serve
from ctrdist.api.submit import follow, status, stop, submit
from ctrdist.api.synth import synth
from ctrdist.api.train import train
from ctrdist.api.tune import tune
from ctrdist.api.update import update

__all__ = [
    "compare", "demo", "evaluate", "explain", "export", "follow", "init", "patch", "plan",
    "predict", "prepare", "recipes", "recommend", "report", "serve", "status", "stop", "submit",
    "synth", "train", "tune", "update",
]  # fmt: skip
