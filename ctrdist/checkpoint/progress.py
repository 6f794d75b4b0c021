"""How far a run has come: all of its state that is not in a tensor."""

from dataclasses import dataclass

from ctrdist.config.job import Job


@dataclass(frozen=True)
class Progress:
    step: int = 0
    """Steps taken. The reading order, the schedule and the random state all follow from it."""
    plateau_lr_scale: float = 1
    """The factor on all learning rates from plateaus so far."""
    best: float | None = None
    best_step: int | None = None
    since_best: int = 0
    """The number of validations since the best one."""

    def finished(self, job: Job, epoch_steps: int) -> bool:
        patience = job.validation.patience
        if patience and self.since_best >= patience:
            return True
        return self.step >= epoch_steps * job.train.epochs


def skipped_too_many(job: Job, trained: int, skipped: int, run_rows: int) -> bool:
    """Whether the skipped rows are more than `train.max_skipped_share` of the rows so far.

    One batch is always allowed, and so are the first 100 if the whole run can make up for them.
    """
    share = job.train.max_skipped_share
    batch = job.train.batch_size
    allowed_so_far = share * (trained + skipped)
    allowed_early = min(share * run_rows, 100 * batch)
    return skipped > max(allowed_so_far, allowed_early, batch)
