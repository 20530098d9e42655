"""MkDocs hooks. The pages are written to be read in the repository, and these make a site of them.

The README and the changelog become pages, and so does each other file or folder outside docs/ that
a page links to. The API page gains the docstrings.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")  # the path in a Markdown link
PACKAGE = "rllib_masked_trading"


def on_files(files, config):
    texts = {f"docs/{file.src_uri}": file.content_string for file in files.documentation_pages()}
    texts |= {path: (ROOT / path).read_text() for path in PAGES}
    linked = {_target(path, link) for path, text in texts.items() for link in LINK.findall(text)}
    for path in sorted({path for path in linked if not path.startswith("docs/")} | set(PAGES)):
        content = texts[path] if path in PAGES else _listing(path)
        files.append(File.generated(config, _on_site(path), content=content))


def on_page_markdown(markdown, page, **_):
    name = page.file.src_uri
    if name.startswith("source-"):
        return markdown
    path = next((path for path in PAGES if PAGES[path] == name), f"docs/{name}")
    markdown = LINK.sub(lambda link: _on_site(_target(path, link[0])), markdown)
    if name == "api.md":
        return "".join(map(_with_docstrings, re.split(r"(?m)^(?=## )", markdown)))
    return markdown


def _target(page, link):
    """Where a link leads, from the repository's root."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _on_site(path):
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return PAGES.get(path) or "source-" + re.sub(r"\W", "-", path) + ".md"


def _listing(path):
    """A page that shows a file, or each file of a folder."""
    target, parts = ROOT / path, [f"---\nsearch: {{exclude: true}}\n---\n# {path}"]
    for file in sorted(filter(Path.is_file, target.iterdir())) if target.is_dir() else [target]:
        heading = f"## {file.name}\n\n" if target.is_dir() else ""
        parts.append(f"{heading}````{file.suffix[1:] or 'text'}\n{file.read_text()}````")
    return "\n\n".join(parts)


def _with_docstrings(section):
    """After a section's list of names, the docstring of each."""
    listed = " ".join(re.findall(r"(?m)^- (.*?): ", section))
    names = re.findall(r"`(\w+)[^`]*`", listed)
    return section + "".join(f"\n::: {PACKAGE}.{name}\n\n" for name in names)
