"""Each module and class of 0.1.0 can be imported under its old name."""

import json
import pkgutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from lit_llm.batch import Step
from lit_llm.compat.old_names import OLD_NAMES
from lit_llm.model import loading

ROOT = Path(__file__).parents[2]
RELEASED = json.loads((ROOT / "tests/fixtures/modules-0.1.0.json").read_text(encoding="utf-8"))
# These internal classes were not renamed. A library call does their work, or the work is gone.
REMOVED = {
    "lit_llm.data.module.Consumer",
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_released_module_and_class_can_be_imported():
    missing = {
        f"{module}.{name}"
        for module, names in RELEASED.items()
        for name in ["__name__", *names]
        if not hasattr(import_module(module), name)
    }

    assert missing <= REMOVED


def test_every_entry_of_the_table_leads_to_a_name_of_today():
    for new in OLD_NAMES.values():
        owner, _, name = f"lit_llm.{new}".rpartition(".")
        is_field = name in getattr(pkgutil.resolve_name(owner), "__annotations__", {})
        assert new not in OLD_NAMES
        assert is_field or pkgutil.resolve_name(f"lit_llm.{new}")


def test_an_old_module_warns_at_the_line_that_imports_it():
    code = "from lit_llm.cli.run_folder import RunFolder; print(RunFolder.__module__)"

    finished = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)

    assert finished.stdout == "lit_llm.run_folder\n"
    assert "<string>:1: DeprecationWarning: lit_llm.cli.run_folder is now lit_llm.run_folder" in finished.stderr


def test_an_old_class_name_warns_and_gives_the_new_class():
    with pytest.deprecated_call(match="loading.Origin is now lit_llm.model.loading.ModelSource") as caught:
        assert loading.Origin is loading.ModelSource

    assert caught[0].filename == __file__


def test_an_old_field_name_warns_and_gives_the_value():
    step = Step([], examples=1, tokens=9, target_tokens=4)

    with pytest.deprecated_call(match="Step.scored is now"):
        assert step.scored == 4


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError):
        import_module("lit_llm.cli.nothing")
    with pytest.raises(AttributeError):
        _ = loading.Nothing
