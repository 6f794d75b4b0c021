"""The default rates, schedule and Adagrad's start for a batch of more than `BASE_BATCH` rows."""

import math

from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.config.keys import keys_of
from ctrdist.config.load import changed
from ctrdist.config.training import Tables, Train
from ctrdist.suggest.sizing import BASE_BATCH, training_rows, two_digits

RATE_KEYS = ("train.lr", "train.warmup_steps", "tables.lr", "tables.initial_sum", "train.decay")
"""The keys that the rule fills in."""
DECIDING_KEYS = ("train.batch_size", "train.epochs", "train.optimizer", "tables.optimizer")
"""The keys of training that their values follow from."""

_MOST_GROWTH = 16
"""No rate follows the batch past this many times `BASE_BATCH`, where it might diverge."""
_MOST_ADAGRAD_FACTOR = 16
_MOST_FACTOR_TIMES_FIELDS = 110
"""A step moves the frequent ids of all fields at once, so with more fields it must be shorter."""
_ENOUGH_STEPS = 3000
"""From this many steps on, Adagrad's usual rate takes frequent ids far enough."""
_LONGEST_WARMUP = 1000


def is_large(job: Job) -> bool:
    return job.train.batch_size > BASE_BATCH


def with_large_batch_defaults(job: Job, earlier: Job | None = None) -> Job:
    """`earlier` is the job of the run whose weights and optimizer state this one starts from."""
    if not is_large(job) or not open_rates(job):
        return job
    return changed(job, large_batch_defaults(job, training_rows(job), earlier))


def open_rates(job: Job) -> list[str]:
    """Those of `RATE_KEYS` that the job leaves out."""
    keys = keys_of(job)
    return [name for name in RATE_KEYS if not keys[name].given]


def large_batch_defaults(job: Job, rows: int, earlier: Job | None = None) -> dict[str, float | str]:
    """The keys that the job leaves out, and that change if `data.train` has so many rows."""
    trained_rows = rows * (1 - job.data.split.valid - job.data.split.test)
    growth = min(min(job.train.batch_size, trained_rows) / BASE_BATCH, _MOST_GROWTH)
    if growth <= 1:
        return {}
    steps = job.train.epochs * math.ceil(trained_rows / job.train.batch_size)
    left_out = open_rates(job)
    defaults: dict[str, float | str] = {}
    if "train.lr" in left_out and job.train.optimizer != "adagrad":
        # Adam and RMSprop divide by the gradient's size, whose noise falls with the square root.
        factor = growth if job.train.optimizer == "sgd" else math.sqrt(growth)
        defaults["train.lr"] = two_digits(Train().lr * factor)
    if "tables.lr" in left_out and job.tables.optimizer == "sgd":
        defaults["tables.lr"] = two_digits(Tables().lr * growth)
    if job.tables.is_adagrad and {"tables.lr", "tables.initial_sum"}.issubset(left_out):
        factor = _adagrad_factor(job, growth, steps, earlier)
        if factor > 1:
            defaults["tables.lr"] = two_digits(Tables().lr * factor)
            defaults["tables.initial_sum"] = Tables().initial_sum * factor  # to hold rare ids back
            defaults["train.decay"] = "linear"  # so that frequent ids settle after their long steps
    if defaults:
        fewest_steps = int(steps * job.data.keep_negatives)
        defaults["train.warmup_steps"] = min(fewest_steps // 10, _LONGEST_WARMUP)
    return {name: value for name, value in defaults.items() if name in left_out}


def _adagrad_factor(job: Job, growth: float, steps: int, earlier: Job | None) -> float:
    """A rare id gets the same updates at any batch size, but a frequent one gets one a step.
    So only a run of few steps needs a higher rate."""
    most = min(_MOST_ADAGRAD_FACTOR, _MOST_FACTOR_TIMES_FIELDS / len(fields_of(job.features)))
    factor = min(_ENOUGH_STEPS / steps, growth**2, most)
    if earlier and earlier.tables.is_adagrad:
        # Its sums go on. Against them, an id's step is in proportion to rate / batch size.
        rate_for_same_steps = earlier.tables.lr * job.train.batch_size / earlier.train.batch_size
        factor = min(factor, rate_for_same_steps / Tables().lr)
    return two_digits(factor)
