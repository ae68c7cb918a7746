"""This MkDocs hook publishes the files outside docs/ that pages link to.

Links are written as paths in the repository, so that they work in a clone too. On the site, the README is the home
page, and an example or a benchmark is a page that lists its source.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
TOP_PAGES = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md": "CONTRIBUTING.md",
}
LANGUAGES = {".json": "json", ".py": "python", ".toml": "toml", ".xml": "xml"}
# The path of a relative link, without its anchor.
LINK_PATH = re.compile(r"(?<=\]\()(?!https?:)[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, uri in TOP_PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(path)))
    for path in _linked_sources(files):
        page = File.generated(config, _site_uri(path), content=_listing(path), inclusion=InclusionLevel.NOT_IN_NAV)
        files.append(page)
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.abs_src_path is None:
        return markdown
    folder = Path(page.file.abs_src_path).parent

    def site_link(match: re.Match[str]) -> str:
        uri = _site_uri((folder / match[0]).resolve())
        return Path(os.path.relpath(uri, Path(page.file.src_uri).parent)).as_posix()

    return LINK_PATH.sub(site_link, markdown)


def _linked_sources(files: Files) -> list[Path]:
    """Return the linked files and folders that are not pages. A missing one is left for MkDocs to report."""
    targets = set()
    for file in files.documentation_pages():
        folder = Path(file.abs_src_path).parent
        targets.update((folder / link).resolve() for link in LINK_PATH.findall(file.content_string))
    outside = [path for path in targets if not path.is_relative_to(DOCS) and path not in TOP_PAGES]
    return sorted(path for path in outside if path.exists())


def _site_uri(path: Path) -> str:
    if path in TOP_PAGES:
        return TOP_PAGES[path]
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"source/{path.relative_to(ROOT).as_posix()}.md"


def _listing(path: Path) -> str:
    """Return a page that shows a file, or the source files in a folder."""
    shown = [path]
    if path.is_dir():
        shown = sorted(file for file in path.iterdir() if file.suffix in (".py", ".xml"))
    parts = ["---\nsearch:\n  exclude: true\n---", f"# {path.relative_to(ROOT).as_posix()}"]
    for file in shown:
        language = LANGUAGES.get(file.suffix, "text")
        parts.append(f'````{language} title="{file.name}"\n{file.read_text(encoding="utf-8")}````')
    return "\n\n".join(parts)
