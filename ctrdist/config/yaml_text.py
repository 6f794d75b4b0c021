"""YAML text becomes plain values, within limits that keep a hostile or broken file cheap."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import yaml

from ctrdist.errors import JobError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000
"""The most keys and values in a job, with each alias counted as what it stands for."""
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice. `yes`, `no`, `on` and `off` stay text, as in YAML 1.2."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > MAX_DEPTH:
            raise JobError(f"{self.name} {_TOO_DEEP}")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        check_size(node, self.name)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise yaml.MarkedYAMLError(None, None, f"{key!r} is given twice", node.start_mark)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_boolean(self, node: yaml.ScalarNode) -> bool | str:
        return {"true": True, "false": False}.get(node.value.lower(), str(node.value))


_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_boolean)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    if len(text) > MAX_BYTES:
        raise JobError(f"{origin[:200]} is larger than the limit of {MAX_BYTES:,} bytes for a job")
    try:
        loader = _Loader(text)
        loader.name = origin[:200]
        return loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise JobError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}") from None


def check_size(tree: Any, origin: str) -> None:
    """Walks YAML nodes or plain values, and stops at the first limit that they pass."""
    pending = [(tree, 0)]
    values = characters = 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, yaml.MappingNode):
            value = [node for pair in value.value for node in pair]
        elif isinstance(value, yaml.Node):
            value = value.value
        elif isinstance(value, Mapping):
            value = [*value.keys(), *value.values()]
        if depth > MAX_DEPTH:
            raise JobError(f"{origin} {_TOO_DEEP}")
        if isinstance(value, list | tuple):
            values += len(value)
            pending += ((item, depth + 1) for item in value)
        characters += len(value) if isinstance(value, str) else 0
        if values > MAX_VALUES or characters > 16 * MAX_BYTES:
            raise JobError(
                f"{origin} is past the limit of {MAX_VALUES:,} values, or of 16 MiB of text, "
                "with its aliases written out"
            )
