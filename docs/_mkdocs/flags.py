"""This MkDocs hook writes the table of flags from the options that the plugin gives to pytest."""

from typing import Any

from pytest_policyeval.plugin.options import add_options

PLACEHOLDER = "<!-- The site has a table of flags here. `pytest --help` prints the same. -->"


class OptionRecorder:
    """Stands in for pytest's parser, which has no public way to list what was added to it."""

    def __init__(self) -> None:
        self.flags: dict[str, dict[str, Any]] = {}
        self.settings: set[str] = set()

    def getgroup(self, *_: str) -> "OptionRecorder":
        return self

    def addoption(self, flag: str, **keywords: Any) -> None:
        self.flags[flag] = keywords

    def addini(self, name: str, *_: Any, **__: Any) -> None:
        self.settings.add(name)


def flags_table() -> str:
    recorder = OptionRecorder()
    add_options(recorder)
    lines = ["| flag | ini setting | meaning |", "|---|---|---|"]
    for flag, keywords in recorder.flags.items():
        usage = flag
        if keywords.get("metavar"):
            usage += f"={keywords['metavar']}"
        setting = ""
        if keywords["dest"] in recorder.settings:
            setting = f"`{keywords['dest']}`"
        # argparse's help texts double the percent sign.
        meaning = keywords["help"].replace("%%", "%")
        lines.append(f"| `{usage}` | {setting} | {meaning} |")
    return "\n".join(lines)


def on_page_markdown(markdown: str, **_: Any) -> str:
    if PLACEHOLDER not in markdown:
        return markdown
    return markdown.replace(PLACEHOLDER, flags_table())
