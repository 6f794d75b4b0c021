"""The table of heads. A head is made from `(model, shape)` and maps `Fields` to [batch] logits.

One that reads only the vectors, or only the first-order weights, says so in `reads`, and its
tables are that much narrower.
"""

import pkgutil

from torch import nn

from ctrdist.config.model import Model
from ctrdist.errors import JobError
from ctrdist.model.heads import dcnv2, deepfm, dlrm, dnn, finalmlp, fm, fnn, lr, pnn, wide_deep

HEADS: dict[str, type[nn.Module]] = {
    "lr": lr.LR,
    "fm": fm.FM,
    "dnn": dnn.DNN,
    "fnn": fnn.FNN,
    "ipnn": pnn.PNN,
    "opnn": pnn.PNN,
    "pnn": pnn.PNN,
    "wide_deep": wide_deep.WideDeep,
    "deepfm": deepfm.DeepFM,
    "dcnv2": dcnv2.DCNv2,
    "dlrm": dlrm.DLRM,
    "finalmlp": finalmlp.FinalMLP,
}


def head_class(model: Model) -> type[nn.Module]:
    if not model.head:
        return HEADS[model.name]
    try:
        found = pkgutil.resolve_name(model.head)
    except (ImportError, AttributeError) as error:
        raise JobError(
            f"model.head: can't import {model.head} ({error}); is it on PYTHONPATH?"
        ) from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise JobError(f"model.head: {model.head} is no subclass of torch.nn.Module")
    return found
