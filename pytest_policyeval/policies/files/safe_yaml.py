"""Reading what `yaml.dump` wrote as plain data. No Python tag is imported or called."""

from pathlib import Path
from typing import Any

from pytest_policyeval.base.errors import PolicyEvalError, import_extra


def read_yaml(path: Path, extra: str) -> Any:
    """A tagged value comes back as the plain mapping, tuple or text under its tag."""
    yaml = import_extra("yaml", extra)

    def untagged(loader: Any, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return tuple(loader.construct_sequence(node, deep=True))
        return tag.removeprefix("name:") if tag.startswith("name:") else node.value

    # A subclass, because constructors are registered on the class and the user's own safe_load must stay strict.
    plain: Any = type("PlainLoader", (yaml.SafeLoader,), {})
    plain.add_multi_constructor("tag:yaml.org,2002:python/", untagged)
    try:
        return yaml.load(path.read_bytes(), plain)
    except yaml.YAMLError as error:
        raise PolicyEvalError(f"{path} is not valid YAML. Mend it, or copy it from the run again.\n{error}") from None
