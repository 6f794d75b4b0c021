"""Logs a run's loss, metrics and throughput."""

import time
from collections import Counter
from typing import Any, NamedTuple

from ctrdist.model.network import Network
from ctrdist.train.callback import Stepped
from ctrdist.train.metrics_log import MetricsLog
from ctrdist.train.status import Status
from ctrdist.train.step import Trainer

_START_STEPS = 3
"""The first N steps include compiling and waiting for data, so throughput leaves them out."""
_WARNED_BATCHES = 10
"""Skipped rows get a warning until they are as many as this many batches."""


class Work(NamedTuple):
    """Rows, and the seconds that each phase took for them."""

    rows: int
    seconds: Counter[str]

    def since(self, earlier: "Work") -> "Work":
        return Work(self.rows - earlier.rows, self.seconds - earlier.seconds)

    @property
    def rows_per_second(self) -> float | None:
        """Without the time of evaluation."""
        training = self.seconds.total() - self.seconds["evaluation"]
        return self.rows / training if self.rows and training else None


class Monitor:
    """A `Callback`. Every worker has one, but only rank 0's has a log to write."""

    def __init__(
        self, trainer: Trainer, status: Status, log: MetricsLog | None, step: int, steps: int
    ) -> None:
        self._trainer = trainer
        self._job = trainer.job
        self._status = status
        self._log = log
        self._first_step = step
        self._logged_skipped_rows = trainer.totals.read().skipped_rows
        self._work_at_start = self._work_at_last_line = self._work_so_far()
        earlier = log.earlier if log else []
        validations = [line["valid"][self._job.metric] for line in earlier if "valid" in line]
        status.facts |= {"step": step, "steps": steps, "validations": validations}

    def after_step(self, stepped: Stepped) -> None:
        step = stepped.progress.step
        self._status.facts["step"] = step
        if stepped.valid or stepped.is_last or step % self._job.log.every_steps == 0:
            if self._log:
                self._write(self._log, stepped)
            self._trainer.totals.reset_loss()
        if step == self._first_step + _START_STEPS and not stepped.is_last:
            self._work_at_start = self._work_so_far()
        self._trainer.clock.lap("logging")

    def steady_work(self) -> Work:
        """All since the first `_START_STEPS`."""
        return self._work_so_far().since(self._work_at_start)

    def _work_so_far(self) -> Work:
        totals = self._trainer.totals.read()
        rows = int(totals.trained_rows + totals.skipped_rows)
        return Work(rows, Counter(self._trainer.clock.seconds()))

    def _write(self, log: MetricsLog, stepped: Stepped) -> None:
        line = self._line(stepped)
        log.write(line)
        inputs = self._trainer.passes.last_inputs
        network = self._trainer.network
        if self._job.log.histograms and inputs and isinstance(network, Network):
            log.write_layers(network, inputs, stepped.progress.step)
        # Another thread publishes the facts, so values are replaced and never changed in place.
        facts = self._status.facts
        if stepped.valid:
            facts["validations"] = [*facts["validations"], stepped.valid[self._job.metric]]
        facts["metrics"] = facts.get("metrics", {}) | line
        facts["summary"] = self._summary(line, facts["validations"])

    def _line(self, stepped: Stepped) -> dict[str, Any]:
        totals, step = self._trainer.totals.read(), stepped.progress.step
        so_far = self._work_so_far()
        work = so_far.since(self._work_at_last_line)
        self._work_at_last_line = so_far
        line: dict[str, Any] = {
            "step": step,
            "rows": int(totals.trained_rows),
            "loss": totals.loss / totals.weight if totals.weight else None,
            "time": time.time(),
            "lr": self._job.train.lr * stepped.lr_scale,
            "rows_per_second": work.rows_per_second,
            "data_wait_seconds": float(work.seconds["data"]),
        }
        if totals.skipped_rows > self._logged_skipped_rows:
            self._logged_skipped_rows = totals.skipped_rows
            line["rows_skipped"] = int(totals.skipped_rows)
            if totals.skipped_rows < _WARNED_BATCHES * self._job.train.batch_size:
                self._status.log(
                    f"Warning: by step {step}, {totals.skipped_rows:,.0f} rows were skipped, as "
                    "the loss or gradient of their batch was not finite. Such a batch changes "
                    "nothing."
                )
        if stepped.valid:
            line["valid"] = stepped.valid
        return line

    def _summary(self, line: dict[str, Any], validations: list[float | None]) -> str:
        parts = []
        if line["rows_per_second"] is not None:
            parts.append(f"{line['rows_per_second']:,.0f} rows/s")
        if line["loss"] is not None:
            parts.append(f"loss {line['loss']:.4f}")
        if validations and validations[-1] is not None:
            parts.append(f"valid {self._job.metric} {validations[-1]:.4f}")
        return ", ".join(parts)
