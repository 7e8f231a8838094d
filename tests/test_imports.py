"""Imports run one way, and the quick commands stay quick."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lit_llm

PACKAGE = Path(lit_llm.__file__).parent

# No part imports one that comes after it.
ORDER = ["data", "model", "tuning", "export", "tracking", "callbacks", "strategies", "objectives", "cli"]


def imported_parts(file):
    tree = ast.parse(file.read_text(encoding="utf-8"))
    names = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {name.split(".")[1] for name in names if name.startswith("lit_llm.")}


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_those_before_it(part):
    later = {*ORDER[ORDER.index(part) + 1 :], *(["data"] if part == "model" else [])}

    assert {
        str(file): found for file in (PACKAGE / part).rglob("*.py") if (found := imported_parts(file) & later)
    } == {}


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--version"], ["recipes"]], ids=str)
def test_help_version_and_recipes_import_no_torch(arguments):
    code = f"import sys; from lit_llm.cli.main import main; main({arguments!r}); sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
