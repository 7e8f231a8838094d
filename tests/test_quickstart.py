from pathlib import Path

import pytest

from tests.running import board, command


@pytest.mark.slow
def test_the_first_steps_of_the_quickstart_lower_the_validation_loss(capsys):
    recipe = Path(__file__).parents[1] / "configs/quickstart.yaml"
    shortened = "--trainer.max_steps 5 --data.holdout 6 --data.global_batch_size 4 --export.model false"

    assert command(f"fit --config '{recipe}' {shortened}") == 0

    losses = board("runs/quickstart")["val/loss"]
    assert losses[5] < 0.9 * losses[0]
    assert "fast path" in capsys.readouterr().out
