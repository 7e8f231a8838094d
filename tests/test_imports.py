"""Imports run one way, and the quick commands stay quick."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import lit_llm

PACKAGE = Path(lit_llm.__file__).parent

# No part imports one that comes after it, by any way round.
ORDER = ["data", "model", "tuning", "forecast", "inference", "export", "tracking", "objectives"]


def statements(node):
    """All but those that only a type checker follows."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield child
            yield from statements(child)


@pytest.fixture(scope="module")
def imports():
    """For each module of the package, those that it imports."""
    files = {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in PACKAGE.rglob("*.py")
    }
    found = {name: set() for name in files}
    for name, file in files.items():
        for node in statements(ast.parse(file.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
                module = getattr(node, "module", alias.name)
                found[name] |= {f"{module}.{alias.name}"} & files.keys() or {module} & files.keys()
    return found


@pytest.mark.parametrize("part", ORDER)
def test_imports_have_no_cycle_and_lead_only_to_earlier_parts(part, imports):
    later = {*ORDER[ORDER.index(part) + 1 :], *(["data"] if part == "model" else [])}
    reached = {}
    for name in TopologicalSorter(imports).static_order():
        reached[name] = imports[name].union(*(reached[one] for one in imports[name]))

    own = [name for name in imports if name.split(".")[1:2] == [part]]
    assert own and [(name, one) for name in own for one in reached[name] if later & set(one.split(".")[1:2])] == []


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--version"], ["recipes"]], ids=str)
def test_help_version_and_recipes_import_no_torch(arguments):
    code = f"import sys; from lit_llm.cli.main import main; main({arguments!r}); sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
