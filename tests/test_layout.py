"""The rules of the layout that import-linter cannot check."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TREES = {
    str(file.relative_to(ROOT)): ast.parse(file.read_bytes())
    for folder in ("plugin", "models", "callbacks")
    for file in (ROOT / folder).rglob("*.py")
}
OF_TORCH = {"_buffers", "_parameters", "_version"}


def attributes_in(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def members_of(tree):
    methods = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    return methods | {node.attr for node in attributes_in(tree) if is_own(node) and isinstance(node.ctx, ast.Store)}


@pytest.mark.slow
def test_no_file_reaches_into_another_s_private_members():
    members = {name: members_of(tree) for name, tree in TREES.items()}
    private = {one for own in members.values() for one in own if one[0] == "_" and one[1] != "_"} - OF_TORCH
    reaching = [
        f"{name}:{node.lineno}"
        for name, tree in TREES.items()
        for node in attributes_in(tree)
        if not is_own(node) and node.attr in private - members[name]
    ]
    assert not reaching


def test_a_class_name_stands_for_one_thing():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1 and not name.startswith("_")]
