"""A JSON file that is read into a typed value, and written from one."""

from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from ctrdist import storage
from ctrdist.errors import Damaged
from ctrdist.stored.formats import Format, read_object


class JsonFile(BaseModel):
    """A subclass's fields are the file's keys. One that was never set is left out of the file."""

    format: ClassVar[Format | None] = None
    """None for a file that holds no version."""

    @classmethod
    def read(cls, uri: str) -> Self | None:
        """None if there is no such file."""
        content = cls.format.read(uri) if cls.format else read_object(uri)
        if content is None:
            return None
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise Damaged(f"{uri} is damaged: its {key} is missing or altered") from None

    def write(self, uri: str) -> None:
        content = self.model_dump(mode="json", by_alias=True, exclude_unset=True)
        if self.format:
            self.format.write(uri, content)
        else:
            storage.write_json(uri, content)
