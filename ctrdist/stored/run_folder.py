"""Where each file of a run lies. See docs/formats.md."""

import re
from dataclasses import dataclass
from typing import Any, Self

from ctrdist import storage
from ctrdist.stored.formats import read_object

_CHECKPOINTS = "checkpoints"


class _Entry:
    """A file or folder in a run folder. As an attribute of one, it is its URI."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: "RunFolder", owner: type) -> str:
        return f"{folder.uri}/{self.name}"


@dataclass(frozen=True)
class RunFolder:
    uri: str

    job = _Entry("job.yaml")
    used_job = _Entry("job.used.yaml")
    """The run's job, where `job.yaml` is the user's own file."""
    lock = _Entry("lock")
    inputs = _Entry("inputs.json")
    rows = _Entry("rows")
    """The rows that were given in memory, as Parquet."""
    prepared = _Entry("prepared")
    checkpoints = _Entry(_CHECKPOINTS)

    status = _Entry("status.json")
    stop = _Entry("stop")
    hung = _Entry("hung")
    log = _Entry("metrics.jsonl")
    tensorboard = _Entry("tensorboard")
    trace = _Entry("trace.json")
    mlflow = _Entry("mlflow.json")

    result = _Entry("result.json")
    failure = _Entry("failed.json")
    curves = _Entry("curves.json")
    evaluation = _Entry("evaluation.json")
    baseline = _Entry("baseline.json")
    typical_users = _Entry("users.safetensors")
    explanation = _Entry("explanation.json")

    updates = _Entry("updates.json")
    profile = _Entry("profile.json")
    counts = _Entry("counts")
    held_out = _Entry("held_out")
    side = _Entry("side")
    """Its side tables and newest histories."""

    trial_record = _Entry("trial.json")
    best_job = _Entry("best.yaml")
    best_run = _Entry("best")

    @property
    def replaced_files(self) -> set[str]:
        """What a run writes over or removes without looking at what is there."""
        return {
            self.inputs, self.status, self.stop, self.hung, self.log, self.trace, self.mlflow,
            self.result, self.failure, self.curves, self.evaluation, self.updates, self.profile,
            self.baseline, self.typical_users, self.explanation,
        }  # fmt: skip

    @classmethod
    def of_checkpoint(cls, checkpoint: str) -> Self:
        """For a checkpoint that was copied out of its run, its own folder."""
        run, folder, _ = checkpoint.rsplit("/", 2)
        return cls(run if folder == _CHECKPOINTS else checkpoint)

    def checkpoint(self, step: int) -> str:
        return f"{self.checkpoints}/step-{step:09}"

    def checkpoint_steps(self) -> list[int]:
        """Newest first, including those of unfinished checkpoints."""
        matches = (re.fullmatch(r"step-(\d+)", name) for name in storage.children(self.checkpoints))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def hang_record(self, rank: int) -> str:
        return f"{self.hung}/rank-{rank}.json"

    def trial(self, number: int) -> "RunFolder":
        return RunFolder(f"{self.uri}/trials/{number}")

    def entries(self) -> set[str]:
        """The URI of each file and folder that is directly in it now."""
        return {f"{self.uri}/{name}" for name in storage.children(self.uri)}

    def read_result(self) -> dict[str, Any]:
        """Empty unless the run has finished."""
        return read_object(self.result) or {}
