"""The package's structure: imports run one way, each secret has one home, and the quick commands stay quick."""

import ast
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import lit_llm

PACKAGE = Path(lit_llm.__file__).parent

# Lowest first. A part imports only from the rows above its own, and from itself.
LAYERS = [
    {"compat"},
    {"top level"},
    {"axolotl", "data", "model"},
    {"tuning"},
    {"module_settings", "policy"},
    {"forecast"},
    {"checkpoint"},
    {"inference"},
    {"evaluation", "export"},
    {"strategies"},
    {"tracking"},
    {"callbacks"},
    {"training"},
    {"objectives"},
    {"run"},
    {"cli"},
    {"__main__"},
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}


@pytest.fixture(scope="module")
def trees():
    """The syntax tree of each module, but for the root, which only lists the public names."""
    files = [file for file in PACKAGE.rglob("*.py") if file != PACKAGE / "__init__.py"]
    names = (".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts) for file in files)
    return {
        name.removesuffix(".__init__"): ast.parse(file.read_text(encoding="utf-8"))
        for name, file in zip(names, files, strict=True)
    }


@pytest.fixture(scope="module")
def imports(trees):
    """For each module, those that it imports: at the top, in a function, or only for a type checker."""
    found = {name: set() for name in trees}
    for name, node in nodes(trees, ast.Import | ast.ImportFrom):
        for alias in node.names:
            module = getattr(node, "module", alias.name)
            found[name] |= {f"{module}.{alias.name}"} & trees.keys() or {module} & trees.keys()
    return found


def nodes(trees, kind, outside=None):
    for name, tree in trees.items():
        if part_of(name) != outside:
            yield from ((name, node) for node in ast.walk(tree) if isinstance(node, kind))


def part_of(module):
    part = module.split(".")[1]
    return part if part in HEIGHTS or (PACKAGE / part).is_dir() else "top level"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_imports_have_no_cycle(imports):
    assert set(TopologicalSorter(imports).static_order()) == imports.keys()


def test_imports_lead_only_to_lower_parts(imports):
    upward = [
        (name, imported)
        for name in imports
        for imported in imports[name]
        if part_of(imported) != part_of(name) and HEIGHTS[part_of(imported)] >= HEIGHTS[part_of(name)]
    ]

    assert upward == []


def test_only_compat_uses_another_library_s_private_names(trees):
    attributes = list(nodes(trees, ast.Attribute, outside="compat"))
    ours = {node.name for _, node in nodes(trees, ast.FunctionDef | ast.ClassDef)}
    ours |= {node.id for _, node in nodes(trees, ast.Name) if isinstance(node.ctx, ast.Store)}
    ours |= {
        node.attr for _, node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    ours |= {"_asdict", "_replace", "_fields", "_exit"}  # documented, despite the underscore
    used = [(name, node.attr) for name, node in attributes]
    for name, call in nodes(trees, ast.Call, outside="compat"):
        if ast.unparse(call.func) in ("getattr", "hasattr", "setattr") and isinstance(call.args[1], ast.Constant):
            used.append((name, call.args[1].value))
    for name, node in nodes(trees, ast.ImportFrom, outside="compat"):
        used += [(name, word) for word in [*node.module.split("."), *(alias.name for alias in node.names)]]

    assert [(name, word) for name, word in used if is_private(word) and word not in ours] == []


def test_only_checkpoint_knows_a_stored_key(trees):
    keys = {"state_dict", "global_step", "optimizer_states", "loops", "format_version", "objective_name", "model."}
    constants = nodes(trees, ast.Constant, outside="checkpoint")

    assert [(name, node.value) for name, node in constants if node.value in keys] == []


def test_no_joint_between_our_parts_is_untyped(trees):
    calls = [(name, ast.unparse(node)) for name, node in nodes(trees, ast.Call)]
    modules = [(name, node) for name, node in nodes(trees, ast.arg) if node.arg in ("module", "pl_module")]

    assert [(name, call) for name, call in calls if call.startswith("cast(Any")] == []
    assert [name for name, node in modules if node.annotation and ast.unparse(node.annotation) == "Any"] == []


def test_no_two_classes_share_a_name(trees):
    counts = Counter(node.name for _, node in nodes(trees, ast.ClassDef))

    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("arguments", [[], ["--help"], ["--version"], ["recipes"], ["convert", "missing.yml"]], ids=str)
def test_help_version_and_recipes_import_no_torch(arguments):
    code = f"import sys; from lit_llm.cli.main import main; main({arguments!r}); sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
