"""`ctrdist recipes`."""

from ctrdist import storage
from ctrdist.api.arguments import Place
from ctrdist.config.recipes import folder as recipe_folder
from ctrdist.storage import outputs


def recipes(out: Place) -> list[str]:
    """Copies the example job files into a new folder."""
    target = outputs.place_for(out, overwrite=False, advice="")
    storage.copy(str(recipe_folder()), target)
    return [file.uri for file in storage.find(target)]
