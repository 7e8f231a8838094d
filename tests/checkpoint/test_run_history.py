from pathlib import Path

import pytest
import torch

from lit_llm.checkpoint.history import RunHistory

RELEASED = sorted(path for path in (Path(__file__).parents[1] / "fixtures").rglob("*.ckpt") if path.is_file())


def test_a_released_history_is_stored_again_as_it_was_read():
    assert RELEASED
    for path in RELEASED:
        stored = torch.load(path, weights_only=True)["callbacks"]["History"]
        assert RunHistory.from_stored(stored).to_stored() == stored


@pytest.mark.parametrize(
    "description", [{}, {"settings": {"seed": 1}, "data": [], "hub_datasets": [], "dropped": {}, "rows": [[1]]}]
)
def test_a_key_that_was_absent_stays_absent(description):
    stored = description | {"curves": {}, "last": {}}

    assert RunHistory.from_stored(stored).to_stored() == stored
