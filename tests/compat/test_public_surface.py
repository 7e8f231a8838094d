"""What 0.1.0 made public still works as it did. Additions are free."""

import json
from pathlib import Path

import pytest

import lit_llm
from lit_llm.strategies.names import NAMES
from lit_llm.tracking.trackers import Trackers
from tests.public_surface import arguments_of, breaks, describe_command, describe_name, listed_by

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures/public-0.1.0.json").read_text(encoding="utf-8"))
# These now follow from the run's length. test_rotation.py holds configs that set them, and old checkpoints, to 0.1.0.
CHOSEN_BY_THE_RUN = {
    "lit_llm.Rotation": [
        "every_n_steps defaulted to 50 and defaults to None",
        "churn defaulted to 1.0 and defaults to None",
    ]
}


def test_the_released_names_keep_their_arguments():
    changes = {path: list(breaks(released, describe_name(path))) for path, released in RELEASED["names"].items()}

    assert {path: found for path, found in changes.items() if found} == CHOSEN_BY_THE_RUN


def test_the_package_exports_the_released_names():
    exported = {path.removeprefix("lit_llm.") for path in RELEASED["names"] if path.count(".") == 1}

    assert exported <= set(lit_llm.__all__)


def test_the_attributes_that_the_docs_use_exist(llama):
    assert lit_llm.SFTModule(llama, optimizer={"lr": 0.5}).lr == 0.5
    assert len(Trackers({"csv": True}, "run").loggers) == 1


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_keeps_its_flags_and_settings(command):
    assert list(breaks(RELEASED["commands"][command], describe_command(command))) == []


def test_the_released_recipes_and_strategies_keep_their_names():
    assert set(RELEASED["recipes"]) <= set(listed_by("recipes"))
    assert set(RELEASED["strategies"]) <= set(NAMES)


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda path, rank=8, added=None, *, bias="none", more=0: None, []),
        (lambda path=".", rank=8, bias="none": None, []),
        (lambda path, rank=8: None, ["bias is gone"]),
        (lambda path, added=None, rank=8, *, bias="none": None, ["rank is no longer at position 1"]),
        (lambda path, *, rank=8, bias="none": None, ["rank is no longer at position 1"]),
        (lambda path, /, rank=8, *, bias="none": None, ["path can no longer be given by name"]),
        (lambda path, rank=16, *, bias="none": None, ["rank defaulted to 8 and defaults to 16"]),
        (lambda path, rank, *, bias="none": None, ["rank is now required"]),
        (lambda path, rank=8, *, bias="none", added: None, ["added is new and required"]),
    ],
)
def test_the_comparison_allows_additions_and_finds_each_kind_of_break(changed, expected):
    released = {"arguments": arguments_of(lambda path, rank=8, *, bias="none": None)}

    assert list(breaks(released, {"arguments": arguments_of(changed)})) == expected
