"""Sphinx configuration. Build the manual with `sphinx-build -q -W docs build/html`.

The pages are plain Markdown that also reads on GitHub, so their links are adapted at build time.
Links to other files of the repository, such as notebooks, become downloads.
"""

import pathlib
import re

from sphinx.application import Sphinx

import jaxlds

project = "jaxlds"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
html_show_copyright = False
html_theme_options = {"page_width": "1200px"}
toc_object_entries_show_parents = "hide"

myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3

# `automodule` documents the names in each module's `__all__`. Methods such as `replace` come from
# internal base classes, so inherited members are included, except those of these built-in types.
autodoc_default_options = {"members": True, "inherited-members": "BaseException,Enum,int,tuple"}
autodoc_typehints = "none"  # The docstrings give the shapes; expanded aliases are unreadable.
napoleon_attr_annotations = False
napoleon_use_ivar = True  # A field under "Attributes" would otherwise be documented twice.

README_PATH = pathlib.Path(__file__).parents[1] / "README.md"
PUBLIC_NAMES = {*jaxlds.__all__} | {
    f"{module}.{name}"
    for module in ("extend", "plot", "structural")
    for name in getattr(jaxlds, module).__all__
}
EXTENSION_CLASSES = {"Emission", "Learner", "Method"}
DOCUMENTED_MEMBERS = {
    name
    for page in pathlib.Path(__file__).parent.glob("*.md")
    for name in re.findall(r"`\.(\w+)", page.read_text(encoding="utf-8"))
}


def link_to_reference(match: re.Match[str]) -> str:
    """Link the matched `code` to the reference entry for `name`, if that is a public name."""
    if match["name"] not in PUBLIC_NAMES:
        return match[0]
    return f"[{match['code']}](#jaxlds.{match['name']})"


def adapt_links(app: Sphinx, page_name: str, source: list[str]) -> None:
    """Make the README the home page, and link public names to their reference entries."""
    text = source[0].replace("](../README.md", "](index.md")
    if page_name == "index":
        app.env.note_dependency(README_PATH)
        readme = re.sub(r"\]\((?!\w+:|#)", "](../", README_PATH.read_text(encoding="utf-8"))
        text = readme.replace("](../docs/", "](") + "\n" + text
    if page_name == "api":
        text = re.sub(
            r"(?<!\[)(?P<code>`(?P<name>[\w.]+)(\(.*?\))?`)(?!\])", link_to_reference, text
        )
    source[0] = re.sub(
        r"\[(?P<code>`(?P<name>[\w.]+)`)\]\(api\.md#[\w-]+\)", link_to_reference, text
    )


def skip_internal_member(app: Sphinx, kind: str, name: str, *_: object) -> bool | None:
    """Hide a class member unless the manual shows it as `.name`, or users subclass the class.

    Returning None leaves the decision to autodoc.
    """
    document = app.env.current_document
    is_extension_api = (
        document.autodoc_module == "jaxlds.extend" or document.autodoc_class in EXTENSION_CLASSES
    )
    if kind == "module" or is_extension_api or name in DOCUMENTED_MEMBERS:
        return None
    return True


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", skip_internal_member)
    app.connect("source-read", adapt_links)
