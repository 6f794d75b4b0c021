"""What TorchRec calls our lookups and tables. It gets numbers, as a column may have any name."""


def feature_key(lookup: int) -> str:
    return f"f{lookup}"


def lookup_of(key: str) -> int:
    """Undoes `feature_key`."""
    return int(key.removeprefix("f"))


def table_key(number: int) -> str:
    """For the table at this place in `Layout.tables`."""
    return f"t{number}"
