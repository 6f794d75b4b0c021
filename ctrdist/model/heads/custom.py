"""The settings of a user's head, which may build on any of the built-in ones."""

import pydantic

from ctrdist.config.model import HEADS, CustomModel, Model


def _most_specific_settings() -> list[type[Model]]:
    """Each head's class, unless another head's extends it."""
    classes = list(dict.fromkeys(head.Settings for head in HEADS.values()))
    extended = {base for settings in classes for base in settings.__mro__[1:]}
    return [settings for settings in classes if settings not in extended]


_BASES: tuple[type[Model], ...] = (CustomModel, *_most_specific_settings())
EveryHeadsKeys = pydantic.create_model("EveryHeadsKeys", __base__=_BASES)
