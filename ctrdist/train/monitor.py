"""Monitors a run: its logged metrics, its throughput, and a profiler trace."""

import tempfile
import time
from collections import Counter
from typing import Any

import torch

from ctrdist import storage
from ctrdist.train.loop import Stepped
from ctrdist.train.metrics_log import MetricsLog
from ctrdist.train.status import Status
from ctrdist.train.step import Trainer

_START_STEPS = 3
"""The first N steps include compiling and waiting for data, so throughput leaves them out."""
_Mark = tuple[int, Counter[str]]


class Monitor:
    """Every worker has a monitor, but only rank 0's writes anything."""

    def __init__(self, trainer: Trainer, status: Status, step: int, steps: int) -> None:
        self.trainer, self.status, self.job = trainer, status, trainer.job
        self.metrics_log = MetricsLog(self.job.run_dir, step) if trainer.rank == 0 else None
        self._first_step, self._skipped = step, int(trainer.totals[3])
        self._started = self._logged = self._mark()
        self._profiler: torch.profiler.profile | None = None
        earlier = self.metrics_log.earlier if self.metrics_log else []
        values = [line["valid"][self.job.metric] for line in earlier if "valid" in line]
        status.facts |= {"step": step, "steps": steps, "validations": values}

    def observe(self, stepped: Stepped) -> None:
        step = self.status.facts["step"] = stepped.progress.step
        if stepped.valid or stepped.last or step % self.job.log.every_steps == 0:
            if self.metrics_log:
                self._write(self.metrics_log, stepped)
            self.trainer.totals[:2] = 0
        if step == self._first_step + _START_STEPS and not stepped.last:
            self._started = self._mark()
        self.trace(step, stepped.last)
        self.trainer.clock.lap("logging")

    def speed(self) -> dict[str, Any]:
        """Rows/s and time per phase, after `_START_STEPS`. Rows/s excludes evaluation time."""
        rate, seconds = _between(self._started, self._mark())
        return {"rows_per_second": rate, "seconds": {k: round(v, 3) for k, v in seconds.items()}}

    def _mark(self) -> _Mark:
        return int(self.trainer.totals[2:].sum()), Counter(self.trainer.clock.seconds())

    def _write(self, metrics_log: MetricsLog, stepped: Stepped) -> None:
        loss, weight, rows, skipped = self.trainer.totals.tolist()
        before, self._logged, step = self._logged, self._mark(), stepped.progress.step
        rate, seconds = _between(before, self._logged)
        line = {
            "step": step,
            "rows": int(rows),
            "loss": loss / weight if weight else None,
            "time": time.time(),
            "lr": self.job.train.lr * stepped.lr_scale,
            "rows_per_second": rate,
            "data_wait_seconds": float(seconds["data"]),
        }
        if skipped > self._skipped:
            line["rows_skipped"] = self._skipped = int(skipped)
            if skipped < 10 * self.job.train.batch_size:
                self.status.log(
                    f"Warning: by step {step}, {skipped:,.0f} rows were skipped, as the loss or "
                    "gradient of their batch was not finite. Such a batch changes nothing."
                )
        if stepped.valid:
            line["valid"] = stepped.valid
            facts = self.status.facts
            facts["validations"] = [*facts["validations"], stepped.valid[self.job.metric]]
        metrics_log.write(line)
        if self.job.log.histograms and self.trainer.last_inputs:
            metrics_log.write_layers(self.trainer.network, self.trainer.last_inputs, step)
        self.status.facts["metrics"] = self.status.facts.get("metrics", {}) | line
        self.status.facts["summary"] = self._summary(line)

    def _summary(self, line: dict[str, Any]) -> str:
        valid = (self.status.facts["validations"] or [None])[-1]
        parts = {
            "{:,.0f} rows/s": line["rows_per_second"],
            "loss {:.4f}": line["loss"],
            f"valid {self.job.metric} {{:.4f}}": valid,
        }
        return ", ".join(text.format(value) for text, value in parts.items() if value is not None)

    def trace(self, step: int, ending: bool = False) -> None:
        """Starts or ends the profiler as `log.trace_steps` asks, once `step` steps are done."""
        if not (self.metrics_log and self.job.log.trace_steps):
            return
        first, last = self.job.log.trace_steps
        if self._profiler and (step >= last or ending):
            self._profiler.stop()
            with tempfile.TemporaryDirectory() as folder:
                self._profiler.export_chrome_trace(f"{folder}/trace.json")
                storage.copy(folder, self.job.run_dir)
            self._profiler = None
        elif first - 1 <= step < last and not (ending or self._profiler):
            self._profiler = torch.profiler.profile()
            self._profiler.start()


def _between(earlier: _Mark, later: _Mark) -> tuple[float | None, Counter[str]]:
    rows, seconds = later[0] - earlier[0], later[1] - earlier[1]
    training = seconds.total() - seconds["evaluation"]
    return rows / training if rows and training else None, seconds
