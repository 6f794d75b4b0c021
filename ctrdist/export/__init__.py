"""From a checkpoint to scores, with neither Ray nor TorchRec."""

from ctrdist.export.predictor import Predictor

__all__ = ["Predictor"]
