"""Imports go one way, with no circle: plainrl, the scripts, extras, envs, common."""

import ast
from graphlib import TopologicalSorter

from launching import ROOT, SCRIPTS

LAYERS = ["common", "envs", "extras", "script", "plainrl"]
FILES = [*SCRIPTS, *(path for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in FILES}


def imports_of(module):
    """Also those within functions."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {member if member in MODULES else node.module for member in members}
    return found & MODULES.keys()


def layer_of(module):
    top = module.partition(".")[0]
    return LAYERS.index(top if top in LAYERS else "script")


def test_no_module_imports_a_higher_layer():
    assert not [(one, other) for one in MODULES for other in imports_of(one) if layer_of(other) > layer_of(one)]


def test_there_is_no_circle():
    order = TopologicalSorter({module: imports_of(module) for module in MODULES}).static_order()
    assert len(list(order)) == len(MODULES) > 100


def test_one_methods_extras_import_no_others():
    for module in (name for name in MODULES if name.startswith("extras.")):
        methods = {name.split(".")[1] for name in imports_of(module) if name.startswith("extras.")}
        assert methods <= {module.split(".")[1]}, module
