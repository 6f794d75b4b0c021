"""Finds a job's head. `HEADS` in `config/model.py` names the built-in ones.

A head is made from `(model, shape)` and maps `Fields` to logits: [batch], or [batch, tasks]. A
built-in head's `Settings` has its own keys of the job's `model` section.

A head that uses only the vectors, or only the first-order weights, says so in `reads`. Then its
tables leave the other part out. One that only concatenates the vectors sets `any_widths`, and gets
each at its feature's own `dim`.
"""

import pkgutil
import sys

from torch import nn

from ctrdist.config.model import HEADS, RETRIEVERS, Model
from ctrdist.errors import JobError

_registered: dict[str, type[nn.Module]] = {}
"""Heads that were passed as classes, keyed by their name in `model.head`."""


def head_class(model: Model) -> type[nn.Module]:
    if not model.head:
        return (RETRIEVERS if model.name in RETRIEVERS else HEADS)[model.name]
    try:
        return _checked(_registered.get(model.head) or pkgutil.resolve_name(model.head), model.head)
    except (ImportError, AttributeError) as error:
        raise JobError(
            f"model.head: can't import {model.head} ({error}); put its module on PYTHONPATH, or "
            "pass the class as `head` to ctrdist.fit or ctrdist.load"
        ) from None


def what_it_reads(model: Model) -> tuple[str, ...]:
    """Padding the sequences costs time, and no built-in head reads them."""
    default = ("vectors", "weights", "sequences") if model.head else ("vectors", "weights")
    reads = getattr(head_class(model), "reads", default)
    return (reads,) if isinstance(reads, str) else tuple(reads)


def register(head: type[nn.Module], name: str | None = None) -> str:
    """Makes `model.head: name` mean this class in this process. Returns the name."""
    _checked(head, repr(head))
    name = name or f"{head.__module__}:{head.__name__}"
    _registered[name] = head
    return name


def is_importable(head: type[nn.Module]) -> bool:
    """False for a class that is defined in a script, a notebook or a function."""
    module = sys.modules.get(head.__module__)
    in_file = head.__module__ != "__main__" and getattr(module, "__file__", None)
    return bool(in_file) and getattr(module, head.__name__, None) is head


def unimportable(model: Model) -> type[nn.Module] | None:
    """The head's class if other processes can't import it and must be sent it, or else None."""
    head = head_class(model)
    named = model.head in (None, f"{head.__module__}:{head.__name__}")
    return None if is_importable(head) and (named or model.head not in _registered) else head


def _checked(head: object, name: str) -> type[nn.Module]:
    if not (isinstance(head, type) and issubclass(head, nn.Module)):
        raise JobError(f"model.head: {name} is no subclass of torch.nn.Module")
    return head
