"""The commands, on rows that are labelled good or bad."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from tests import plain, tiny
from tests.running import board, command


@pytest.fixture
def kto(llama, feedback):
    return f"--model KTOModule --data FeedbackData --model.pretrained {llama} --data.sources feedback.jsonl"


def test_preview_shows_a_row_s_own_sequence_with_its_label(kto, feedback, capsys):
    assert command(f"preview {kto} --json") == 0
    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert command(f"preview {kto} --limit 2") == 0

    for one, row in zip(shown, feedback, strict=True):
        (sequence,) = one["sequences"]
        assert sequence["input_ids"] == plain.encode(row["prompt"] + row["completion"])[0].tolist()
        assert one["label"] is row["label"]
    printed = capsys.readouterr().out
    assert printed.index("labelled good") < printed.index("labelled bad")


@pytest.mark.slow
def test_check_counts_the_labels_and_warns_of_their_imbalance(kto, capsys):
    assert command(f"check {kto}") == 0

    said = capsys.readouterr()
    assert "7 good and 3 bad" in " ".join(said.out.split())
    assert "model.undesirable_weight to 2.333" in " ".join(said.err.split())


@pytest.mark.slow
def test_check_and_fit_refuse_an_unknown_label_before_any_step(kto, feedback, check, capsys):
    feedback[6]["label"] = "perhaps"
    tiny.write("feedback.jsonl", feedback)

    (problem,) = check(kto)["problems"]

    assert "feedback.jsonl, line 7: \"label\" holds 'perhaps'" in problem
    assert command(f"fit {kto} --trainer.default_root_dir run") != 0
    assert "line 7" in capsys.readouterr().err
    assert not Path("run/checkpoints").exists()


@pytest.mark.slow
def test_the_forecast_counts_the_baseline_s_forward_pass(kto, check):
    with_baseline, without = (check(f"{kto} --gpu H100 --model.loss {loss}") for loss in ("kto", "apo_zero"))

    assert 1.1 < with_baseline["seconds_per_step"] / without["seconds_per_step"] < 1.5
    flops = [found["mfu"] * found["seconds_per_step"] for found in (with_baseline, without)]
    assert flops[0] / flops[1] == pytest.approx(4 / 3, rel=0.01)


@pytest.mark.slow
def test_held_out_rows_of_one_label_get_a_warning_and_bad_ones_have_no_token_accuracy(kto, feedback, check, capsys):
    tiny.write("bad.jsonl", [row for row in feedback if not row["label"]])

    (problem,) = check(f"{kto} --data.val_sources bad.jsonl --validation.monitor token_accuracy")["problems"]

    assert "needs a validation row that is good" in problem
    assert command(f"fit {kto} --trainer.default_root_dir run") == 0
    assert command("evaluate run --data bad.jsonl") == 0
    assert "every row is labelled bad, so a model that makes" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_evaluate_predict_and_the_model_card_take_a_kto_run(llama, feedback, capsys):
    rows = [{"ask": row["prompt"], "completion": row["completion"], "liked": row["label"]} for row in feedback]
    source = f"'{{path: {tiny.write('rows.jsonl', rows)}, columns: {{prompt: ask, label: liked}}}}'"
    line = f"--model KTOModule --data FeedbackData --model.pretrained {llama} --model.optimizer.lr 0.001"
    line += f" --data.sources {source} --data.val_sources {source} --data.global_batch_size 4"
    line += " --validation.metrics [chrf] --validation.monitor reward_accuracy --validation.max_new_tokens 2"
    assert command(f"fit {line} --trainer.default_root_dir run") == 0
    capsys.readouterr()

    assert command("evaluate run --json --max_new_tokens 2") == 0

    base, run = (model["metrics"] for model in json.loads(capsys.readouterr().out)["models"])
    policy, reference = map(AutoModelForCausalLM.from_pretrained, ("run/model", llama))
    good, bad = ([row for row in feedback if row["label"] is label] for label in (True, False))
    rises = np.array([plain.log_ratio(policy, reference, row).item() for row in good])
    falls = np.array([-plain.log_ratio(policy, reference, row).item() for row in bad])
    log_probs, counts = zip(*(plain.answer_score(policy, row, "completion") for row in good), strict=True)
    assert (base["reward_accuracy"], base["log_prob_gain"]) == (pytest.approx(0.5), 0)
    assert run["reward_accuracy"] == pytest.approx(((rises > 0).mean() + (falls > 0).mean()) / 2)
    assert run["reward_accuracy"] == pytest.approx(board("run")["val/reward_accuracy"][3])
    assert run["log_prob_gain"] == pytest.approx((rises.mean() + falls.mean()) / 2, abs=1e-4)
    assert run["loss"] == pytest.approx(-sum(log_probs).item() / sum(counts), abs=1e-5)
    written = [json.loads(line) for line in Path("run/evaluation/predictions.jsonl").read_bytes().splitlines()]
    assert [(row["label"], bool(row["reference"])) for row in written] == [(row["label"],) * 2 for row in feedback]
    card = Path("run/model/README.md").read_text()
    assert "- kto\n" in card and "undesirable_weight: 1.0" in card and "val/reward_margin" in card
    assert command(f"predict run {tiny.write('new.jsonl', [{'ask': 'why'}])} answers.jsonl --max_new_tokens 2") == 0
