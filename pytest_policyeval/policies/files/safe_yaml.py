"""Reading what `yaml.dump` wrote as plain data. No Python tag is imported or called."""

from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, import_extra


def read_yaml(path: Path, extra: str) -> Any:
    """Read a YAML file. A value with a Python tag becomes the plain mapping, tuple or text under the tag.

    Args:
        path: The file.
        extra: The extra to suggest if PyYAML is not installed.
    """
    yaml = import_extra("yaml", extra)

    def without_tag(loader: Any, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return tuple(loader.construct_sequence(node, deep=True))
        if tag.startswith("name:"):
            return tag.removeprefix("name:")
        return node.value

    # Constructors are registered on the class. A subclass keeps the user's own safe_load strict.
    loader_class: Any = type("PlainLoader", (yaml.SafeLoader,), {})
    loader_class.add_multi_constructor("tag:yaml.org,2002:python/", without_tag)
    try:
        return yaml.load(path.read_bytes(), loader_class)
    except yaml.YAMLError as error:
        raise PolicyEvalError(f"{path} is not valid YAML. Fix it, or copy it from the run again.\n{error}") from None
