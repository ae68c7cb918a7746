"""Recognises a library's objects without importing the library."""


def derives_from(value: object, package: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of a class with one of these names in that package."""
    for cls in type(value).__mro__:
        if cls.__name__ in class_names and cls.__module__.partition(".")[0] == package:
            return True
    return False
