from pathlib import Path

import torch

from lit_llm.checkpoint.history import RunHistory

RELEASED = sorted(path for path in (Path(__file__).parents[1] / "fixtures").rglob("*.ckpt") if path.is_file())


def test_a_released_history_is_stored_again_as_it_was_read():
    assert RELEASED
    for path in RELEASED:
        stored = torch.load(path, weights_only=True)["callbacks"]["History"]
        assert RunHistory.from_stored(stored).to_stored() == stored | {"changes": []}


def test_a_history_without_a_step_is_stored_without_one():
    stored = RunHistory.from_stored({"curves": {}, "last": {}}).to_stored()

    assert "step" not in stored
    assert RunHistory.from_stored(stored) == RunHistory()
