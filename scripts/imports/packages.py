"""The imports of the Python and JavaScript packages. Those made only for types count too."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

import tree_sitter_javascript
from tree_sitter import Language, Node, Parser

from graph import Import

PYTHON = Path("bindings/python/libpubsub")
JAVASCRIPT = Path("bindings/node/lib")


def judged(source: Path, line: int, text: str, target: Path, entry: Path) -> Import:
    """A package's entry point lies above its other files, and so does everything outside it."""
    is_upward = target != source and (target == entry or not target.is_relative_to(entry.parent))
    return Import(source, line, text, target, "upward" if is_upward else None)


def first_file(stem: Path, *endings: str) -> Path | None:
    return next((file for ending in endings if (file := Path(os.path.normpath(f"{stem}{ending}"))).is_file()), None)


def python_imports() -> Iterator[Import]:
    for source in [*PYTHON.rglob("*.py"), *PYTHON.rglob("*.pyi")]:
        for node in ast.walk(ast.parse(source.read_bytes(), source)):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            base = PYTHON.parent
            if isinstance(node, ast.ImportFrom):
                base = (source.parents[node.level - 1] if node.level else base).joinpath(
                    *(node.module or "").split(".")
                )
            for alias in node.names:
                # The name is a module, or else something that the module before it holds.
                for stem in (base.joinpath(*alias.name.split(".")), base):
                    if target := first_file(stem, ".py", ".pyi", "/__init__.py"):
                        yield judged(source, node.lineno, alias.name, target, PYTHON / "__init__.py")
                        break


def specifiers(node: Node) -> Iterator[tuple[int, str, bool]]:
    """What is required, imported or exported from under `node`, with its line, and whether it is only for types."""
    line, text = node.start_point.row + 1, node.text or b""
    if node.type == "comment":
        for found in re.finditer(rb"""(?:\bimport\(|@import\b[^'"]*)['"]([^'"]+)""", text):
            yield line, found[1].decode(), True
    name = node.child_by_field_name("source")
    function, arguments = node.child_by_field_name("function"), node.child_by_field_name("arguments")
    if function and arguments and function.text in (b"require", b"import"):
        name = next(iter(arguments.named_children), None)
    if name and name.text and name.type in ("string", "template_string"):
        yield line, name.text[1:-1].decode(), False
    for child in node.named_children:
        yield from specifiers(child)


def javascript_imports() -> Iterator[Import]:
    parser = Parser(Language(tree_sitter_javascript.language()))
    for source in [*JAVASCRIPT.rglob("*.js"), *JAVASCRIPT.rglob("*.[cm]js")]:
        for line, name, is_type in specifiers(parser.parse(source.read_bytes()).root_node):
            if name == "libpubsub" or name.startswith("."):
                stem = JAVASCRIPT if name == "libpubsub" else source.parent / name
                declared = first_file(stem, ".d.ts", "/index.d.ts") if is_type else None
                target = declared or first_file(stem, "", ".js", "/index.js") or Path(os.path.normpath(stem))
                yield judged(source, line, name, target, JAVASCRIPT / "index.js")
