"""Reading what `yaml.dump` wrote as plain data. No Python tag is imported or called."""

from pathlib import Path
from typing import Any

from ...records.errors import PolicyEvalError, import_extra


def read_yaml(path: Path) -> dict[str, Any]:
    yaml = import_extra("yaml", "rsl-rl")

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
        content = yaml.load(path.read_bytes(), plain)
    except yaml.YAMLError as error:
        raise PolicyEvalError(f"{path} is not valid YAML. Mend it, or copy it from the run again.\n{error}") from None
    if not isinstance(content, dict):
        raise PolicyEvalError(f"{path} holds no settings. Copy it from the run again.")
    return content
