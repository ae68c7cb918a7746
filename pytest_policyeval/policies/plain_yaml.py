"""Reading a trainer's YAML config without building the Python objects that it names."""

from pathlib import Path
from typing import Any

from ..records.errors import PolicyEvalError, import_extra


def read_yaml(path: Path, extra: str) -> Any:
    """A tagged value comes back as the plain mapping, list or text under its tag."""
    yaml = import_extra("yaml", extra)

    def untagged(loader: Any, suffix: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return loader.construct_sequence(node, deep=True)
        return loader.construct_scalar(node) or suffix.partition("name:")[2]

    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_multi_constructor("", untagged)
    try:
        return yaml.load(path.read_bytes(), loader)
    except yaml.YAMLError as error:
        raise PolicyEvalError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
