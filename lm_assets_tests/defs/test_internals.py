"""Only `defs/internals.py` depends on Dagster's private parts. The import rules keep Dagster in `defs/`."""

import ast

import pytest

from lm_assets_tests.project import ROOT

DEFS = ROOT / "lm_assets" / "defs"


def private_uses(source):
    """The lines that import a private module, read a private attribute, or patch another's object."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import() | ast.ImportFrom():
                names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
                private = any(name.startswith("dagster") and "._" in name for name in names)
            case ast.Attribute(value=ast.Name("self" | "cls")):
                private = False
            case ast.Attribute(attr=name, ctx=use):
                private = isinstance(use, ast.Store) or (name.startswith("_") and not name.endswith("__"))
            case ast.Name("setattr" | "vars"):
                private = True
            case _:
                private = False
        if private:
            yield node.lineno


@pytest.mark.parametrize(
    "line",
    [
        "from dagster._core.execution import compute_logs",
        "import dagster._cli.utils",
        "from dagster import _check",
        "dg._core.errors",
        "instance._run_storage.wipe()",
        "instance.dispose = nothing",
        "vars(compute_logs)['subprocess'] = quiet",
    ],
)
def test_each_kind_of_private_use_is_found(line):
    assert set(private_uses(line)) == {1}


def test_no_other_module_has_one():
    users = {path.name for path in DEFS.rglob("*.py") if any(private_uses(path.read_text()))}
    assert users == {"internals.py"}
