"""Reads a crate's modules: what each defines and which paths it names, under every feature, less test-only code."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

TEST_ONLY = {"test", "doctest", "fuzzing", "pubsub_model"}
NAMES = {"identifier", "type_identifier", "crate", "self", "super", "metavariable"}
SCOPED = {"scoped_identifier", "scoped_type_identifier"}
PARSER = Parser(Language(tree_sitter_rust.language()))

Segments = tuple[str, ...]


class Use(NamedTuple):
    """One leaf of a `use` tree. The name of a glob is `*`."""

    name: str
    path: Segments
    line: int
    visibility: str


@dataclass(eq=False)
class Module:
    path: Segments
    file: Path
    parent: "Module | None"
    children: list["Module"] = field(default_factory=list)
    items: dict[str, str] = field(default_factory=dict)
    """Each name that it defines, with its visibility."""
    uses: list[Use] = field(default_factory=list)
    mentions: dict[Segments, int] = field(default_factory=dict)
    """Each path in its code, with the first line that has it."""

    def tree(self) -> Iterator["Module"]:
        yield self
        for child in self.children:
            yield from child.tree()


def text(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def holds(tokens: list[Node]) -> bool | None:
    """Whether a `cfg` condition holds outside tests, or None if that depends on the build."""
    name = text(tokens[0])
    if name not in ("all", "any", "not"):
        return False if name in TEST_ONLY else None
    values = [holds(each) for each in arguments(tokens[1])]
    if name == "not":
        return None if values[0] is None else not values[0]
    decisive = name == "any"
    return decisive if decisive in values else None if None in values else not decisive


def arguments(tree: Node) -> list[list[Node]]:
    groups: list[list[Node]] = [[]]
    for token in tree.children[1:-1]:
        if token.type == ",":
            groups.append([])
        else:
            groups[-1].append(token)
    return [group for group in groups if group]


def is_test_only(attribute: Node) -> bool:
    name, tree = text(attribute.children[0]), attribute.children[-1]
    return name == "test" or (name == "cfg" and holds(arguments(tree)[0]) is False)


def shipped(node: Node) -> Iterator[tuple[Node, list[Node]]]:
    """The children that are not test-only, each with its attributes."""
    attributes: list[Node] = []
    for child in node.named_children:
        if child.type == "attribute_item":
            attributes.append(child.named_children[0])
        elif child.type == "inner_attribute_item":
            if is_test_only(child.named_children[0]):
                return
        elif not child.is_extra:
            if not any(map(is_test_only, attributes)):
                yield child, attributes
            attributes = []


def segments(node: Node | None) -> Segments:
    if node is None:
        return ()
    if node.type in SCOPED:
        return (*(segments(node.child_by_field_name("path")) or ("",)), text(node.child_by_field_name("name")))
    return (text(node),)


def leaves(node: Node, prefix: Segments) -> Iterator[tuple[str, Segments]]:
    if node.type == "use_list":
        for child, _ in shipped(node):
            yield from leaves(child, prefix)
    elif node.type == "scoped_use_list":
        yield from leaves(node.children[-1], prefix + segments(node.child_by_field_name("path")))
    elif node.type == "use_wildcard":
        yield "*", prefix + segments(next(iter(node.named_children), None))
    else:
        alias = node.child_by_field_name("alias")
        path = prefix + segments(node.children[0] if alias else node)
        path = path[:-1] if path[-1] == "self" and len(path) > 1 else path
        yield text(alias) or path[-1], path


def read_tokens(module: Module, tree: Node) -> None:
    """A macro's tokens are not parsed, so its paths are pieced together."""
    path: Segments = ()
    previous = ""
    for token in tree.children:
        word = text(token).replace("$crate", "crate")
        if token.type in NAMES and previous != ".":
            path = (*path, word) if previous == "::" else (word,)
            if text(token.next_sibling) != "::":
                module.mentions.setdefault(path, token.start_point.row + 1)
        elif word != "::":
            if previous == "::" and path:
                module.mentions.setdefault(path, token.start_point.row + 1)
            path = ()
            read_tokens(module, token)
        previous = word


def files_of(name: str, attributes: list[Node], parent: Module, directory: Path) -> list[Path]:
    """A module's file, and those that a `cfg_attr` may put in its place."""
    files = [file for file in (directory / f"{name}.rs", directory / name / "mod.rs") if file.exists()]
    for attribute in attributes:
        if text(attribute.children[0]) == "path":
            files = [parent.file.parent / text(attribute.children[-1])[1:-1]]
        elif text(attribute.children[0]) == "cfg_attr":
            condition, *settings = arguments(attribute.children[-1])
            if holds(condition) is not False:
                files += [parent.file.parent / text(each[-1])[1:-1] for each in settings if text(each[0]) == "path"]
    if not files:
        raise SystemExit(f"{parent.file}: no file for module {name}")
    return [Path(os.path.normpath(file)) for file in files]


def read_code(module: Module, parent: Node, directory: Path, *, is_top: bool) -> None:
    for node, attributes in shipped(parent):
        name, line = text(node.child_by_field_name("name")), node.start_point.row + 1
        visibility = next((text(child) for child in node.children if child.type == "visibility_modifier"), "")
        if node.type == "mod_item":
            if body := node.child_by_field_name("body"):
                module.children.append(Module((*module.path, name), module.file, module))
                read_code(module.children[-1], body, directory / name, is_top=True)
            else:
                files = files_of(name, attributes, module, directory)
                module.children += [read_file(file, (*module.path, name), module) for file in files]
        elif node.type == "use_declaration":
            module.uses += [Use(*leaf, line, visibility) for leaf in leaves(node.children[-2], ())]
        elif node.type in ("token_tree", "token_repetition"):
            read_tokens(module, node)
        elif node.type in NAMES:
            module.mentions.setdefault((text(node),), line)
        elif node.type in SCOPED and all(part.isidentifier() or not part for part in segments(node)):
            module.mentions.setdefault(segments(node), line)
        elif node.type == "extern_crate_declaration":
            module.uses.append(Use(text(node.child_by_field_name("alias")) or name, ("", name), line, visibility))
        elif node.type != "visibility_modifier":
            if is_top and name:
                module.items[name] = visibility
            read_code(module, node, directory, is_top=False)


def read_file(file: Path, path: Segments = (), parent: Module | None = None) -> Module:
    module = Module(path, file, parent)
    directory = file.parent if file.name in ("lib.rs", "mod.rs") else file.with_suffix("")
    read_code(module, PARSER.parse(file.read_bytes()).root_node, directory, is_top=True)
    return module
