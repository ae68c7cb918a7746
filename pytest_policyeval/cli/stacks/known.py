"""Tells from an id whose environment it is."""

from .single import dm_control_parts, gymnasium_parts, libero_parts, robosuite_parts
from .template import Parts
from .vector import isaac_lab_parts, mjlab_parts, playground_parts

# These libraries' ids do not say whose they are, so the user writes the library and a slash in front.
_BY_LIBRARY = {
    "dm_control": dm_control_parts,
    "libero": libero_parts,
    "playground": playground_parts,
    "robosuite": robosuite_parts,
}
_BY_FIRST_WORD = {"Isaac": isaac_lab_parts, "IsaacContrib": isaac_lab_parts, "Mjlab": mjlab_parts}


def parts_for(env_id: str) -> Parts:
    """Return the parts of a test for an environment, after checking that its library knows it."""
    library, _, name = env_id.partition("/")
    if library in _BY_LIBRARY:
        return _BY_LIBRARY[library](name)
    first_word = env_id.partition("-")[0]
    return _BY_FIRST_WORD.get(first_word, gymnasium_parts)(env_id)
