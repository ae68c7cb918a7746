"""This module adds elements to the page, in such a way that a user's text stays text."""

from xml.etree.ElementTree import Element, SubElement

from pytest_policyeval.base.formatting import printable


def add(parent: Element, tag: str, text: str = "", **attributes: str | float) -> Element:
    """Add an element. An underscore in an attribute's name stands for a hyphen, or is dropped at its end."""
    element = SubElement(parent, tag)
    element.text = printable(text)
    for name, value in attributes.items():
        element.set(name.removesuffix("_").replace("_", "-"), printable(str(value)))
    return element


def add_link(parent: Element, address: str | None, text: str = "") -> Element:
    """Add a link. Without an address it is a placeholder, which browsers show as plain content."""
    if address is None:
        return add(parent, "a", text)
    return add(parent, "a", text, href=address)
