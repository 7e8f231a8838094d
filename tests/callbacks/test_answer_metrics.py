import numpy as np
import pytest

from lit_llm.checkpoint.format import Checkpoint
from tests import routing
from tests.ranks import on_ranks
from tests.routing import TICKETS, chat_of, plain_answers
from tests.running import CONFIGS, board, command, rarely, weights

SCORES = iter(())


def scripted(prediction, reference):
    return next(SCORES)


@pytest.fixture
def line(llama, tmp_path):
    return f"{routing.write_config(tmp_path, llama)} --validation.max_new_tokens 6 --trainer.default_root_dir run"


def on_all_tickets(line, tmp_path):
    source = f"{{path: {tmp_path}/tickets.csv, columns: {{prompt: '{{Subject}}: {{Message}}', completion: Team}}}}"
    return f'{line} --data.holdout 0 --data.val_sources "{source}" --validation.metrics [exact_match,macro_f1]'


def exact_match_of_export():
    answers = plain_answers("run/model", map(chat_of, TICKETS), 6)
    return np.mean([answer.strip() == ticket["Team"] for answer, ticket in zip(answers, TICKETS, strict=True)])


@pytest.mark.slow
def test_metrics_are_logged_at_each_validation_and_leave_training_as_it_was(line, routed, capsys):
    assert (
        command(f"{line} --validation.metrics [exact_match] --validation.every_n_steps 18 --validation.at_start true")
        == 0
    )

    curve = board("run")["val/exact_match"]
    assert list(curve) == [0, 18, 36]
    assert curve[0] == 0 and curve[36] > 0.8
    assert "val/exact_match 0.0000" in capsys.readouterr().out
    assert all(weight.equal(weights(routed)[name]) for name, weight in weights("run").items())


@pytest.mark.parametrize(
    "strategy", [None, pytest.param("ddp", marks=pytest.mark.slow), rarely("fsdp"), rarely("zero3")]
)
def test_exact_match_is_that_of_plain_transformers(strategy, line, tmp_path):
    line = f"{on_all_tickets(line, tmp_path)} --trainer.max_epochs 4 --validation.every_n_steps 16"

    if strategy:
        on_ranks(2, f"{line} --config {CONFIGS}/strategies/{strategy}.yaml --trainer.devices 2")
    else:
        assert command(line) == 0

    assert 0 < board("run")["val/exact_match"][16] == pytest.approx(exact_match_of_export())


def test_the_best_checkpoint_and_patience_follow_the_first_metric(line, monkeypatch, capsys):
    monkeypatch.setattr(f"{__name__}.SCORES", iter([0.1, 0.5, 0.2, 0.3]))
    followed = f"--validation.metrics [{__name__}.scripted] --validation.patience 2 --data.max_val_examples 1"

    assert command(f"{line} {followed} --validation.every_n_steps 1") == 0

    losses = list(board("run")["val/loss"].values())
    assert min(losses) < losses[1]
    assert Checkpoint.read("run/checkpoints/best.ckpt").step == 2
    assert "after step 4 of 36: val/scripted has not improved for 2 validations" in capsys.readouterr().err


@pytest.mark.slow
def test_a_tie_goes_to_the_lower_loss_and_another_metric_on_resuming_is_named(line, capsys):
    line += " --validation.metrics [exact_match] --validation.every_n_steps 1 --ckpt_path last"
    assert command(f"{line} --trainer.max_steps 2") == 0
    assert board("run")["val/exact_match"] == {1: 0, 2: 0}

    assert command(f"{line} --trainer.max_steps 3 --validation.monitor loss") == 0

    assert "from step 3, validation.monitor was exact_match and is loss" in capsys.readouterr().err
    assert Checkpoint.read("run/checkpoints/earlier-best.ckpt").step == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--validation.metrics [exact]", 'cannot have "exact"; choose from exact_match'),
        ("--validation.metrics [json_valid]", "json_valid needs answers in JSON"),
        ("--validation.monitor chrf", "add a metric of the answers to validation.metrics"),
        ("--validation.monitor reward_accuracy", "needs preference pairs"),
        ("--validation.metrics [chrf] --data.holdout 0", "there are no validation rows"),
        ("--validation.metrics [chrf] --data.score all", "cannot go with data.score"),
    ],
)
def test_a_metric_that_cannot_be_had_is_refused_before_training(flags, message, line, capsys):
    assert command(f"{line} {flags}") == 1

    assert message in capsys.readouterr().err
