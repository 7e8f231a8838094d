import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import plain, routing, tiny
from tests.routing import TICKETS, chat_of, plain_answers, write_csv
from tests.running import board, command


@pytest.fixture
def evaluate(capsys):
    def run(arguments):
        capsys.readouterr()
        assert command(f"evaluate {arguments} --json --output out --max_new_tokens 6") == 0
        rows = [json.loads(line) for line in Path("out/predictions.jsonl").read_bytes().splitlines()]
        return json.loads(capsys.readouterr().out), rows

    return run


@pytest.fixture
def fit(llama, tmp_path):
    line = routing.write_config(tmp_path, llama)

    def run(folder, flags=""):
        assert command(f"{line} --trainer.max_steps 1 --trainer.default_root_dir {folder} {flags}") == 0

    return run


def plain_figures(folder, tickets, system=routing.SYSTEM):
    model = AutoModelForCausalLM.from_pretrained(folder)
    chats = [chat_of(ticket, system) for ticket in tickets]
    teams = [ticket["Team"] for ticket in tickets]
    rows = [
        {"messages": [*chat, {"role": "assistant", "content": team}]} for chat, team in zip(chats, teams, strict=True)
    ]
    answers = [answer.strip() for answer in plain_answers(model, chats, 6)]
    return plain.sft_loss(model, rows).item(), np.mean(np.array(answers) == teams), answers


def test_the_base_and_each_run_get_the_figures_of_plain_transformers(routed, llama, fit, evaluate):
    fit("other", "--data.system_prompt Another.")

    found, rows = evaluate(f"{routed} other")

    tickets = [TICKETS[row["line"] - 2] for row in rows]
    assert found["rows"] == len(rows) == 12
    assert [model["name"] for model in found["models"]] == ["base", str(routed), "other"]
    assert [(row["prompt"], row["reference"]) for row in rows] == [
        (chat_of(t)[1]["content"], t["Team"]) for t in tickets
    ]
    models = [(llama, routing.SYSTEM), (routed / "model", routing.SYSTEM), ("other/model", "Another.")]
    for number, (folder, system) in enumerate(models):
        loss, exact_match, answers = plain_figures(folder, tickets, system)
        metrics = found["models"][number]["metrics"]
        assert (metrics["loss"], metrics["exact_match"]) == pytest.approx((loss, exact_match), abs=1e-5)
        assert [row["models"][number]["prediction"] for row in rows] == answers
    assert found["models"][1]["metrics"]["loss"] == pytest.approx(board(routed)["val/loss"][36], abs=1e-5)
    assert found["verdicts"][0].startswith(f"{routed} is better than the base model.")
    assert found["verdicts"][1].startswith("None of ")
    assert "answers is right. There are too few rows to tell" in found["verdicts"][1]


def test_the_results_are_printed_and_go_into_the_run_s_folder(routed, capsys):
    shutil.copytree(routed, "run")

    assert command("evaluate run --limit 5 --max_new_tokens 3") == 0

    out, err = capsys.readouterr()
    assert "5 of 5 right answers exceed --max_new_tokens" in err
    assert "5 rows that run held out for validation" in out
    assert "too few rows to tell" in out
    assert {path.name for path in Path("run/evaluation").iterdir()} == {"report.html", "predictions.jsonl"}


def test_another_file_and_a_metric_of_one_s_own(routed, evaluate, monkeypatch):
    Path("my_metrics.py").write_text(
        "def longer(prediction, reference):\n    return len(prediction) - len(reference)\n"
    )
    monkeypatch.syspath_prepend(".")
    tickets = [ticket | {"Subject": "new"} for ticket in TICKETS[:3]]

    found, _ = evaluate(f"{routed} --data {write_csv('new.csv', tickets)} --metric my_metrics.longer --system Hm.")

    loss, _, answers = plain_figures(routed / "model", tickets, "Hm.")
    longer = np.mean([len(answer) - len(ticket["Team"]) for answer, ticket in zip(answers, tickets, strict=True)])
    metrics = found["models"][1]["metrics"]
    assert (metrics["loss"], metrics["longer"]) == pytest.approx((loss, longer), abs=1e-5)
    assert "longer went from" in found["verdicts"][0]


@pytest.mark.slow
def test_pairs_get_the_preference_accuracy_of_plain_transformers(llama, pairs, evaluate):
    data = "--data PreferenceData --data.sources pairs.jsonl --data.val_sources pairs.jsonl"
    assert command(f"fit --model DPOModule --model.pretrained {llama} {data} --trainer.default_root_dir run") == 0

    found, _ = evaluate("run")

    margins = []
    for folder, entry in zip((llama, "run/model"), found["models"], strict=True):
        model = AutoModelForCausalLM.from_pretrained(folder)
        with torch.no_grad():
            sums = np.array(
                [[plain.answer_score(model, row, side)[0] for side in ("chosen", "rejected")] for row in pairs]
            )
        margins.append(sums[:, 0] - sums[:, 1])
        assert entry["metrics"]["preference_accuracy"] == np.mean(margins[-1] > 0)
    assert found["models"][1]["metrics"]["reward_accuracy"] == np.mean(margins[1] > margins[0])


@pytest.mark.slow
def test_an_orpo_run_is_judged_by_log_probs_per_token_and_a_dpo_run_beside_it_by_their_sums(llama, evaluate):
    """Every answer becomes likelier, and the long rejected ones gain most in sum."""
    pairs = [
        {
            "prompt": [{"role": "user", "content": f"{number}?"}],
            "chosen": [{"role": "assistant", "content": "aaa"}],
            "rejected": [{"role": "assistant", "content": "aab" * 10}],
        }
        for number in range(12)
    ]
    line = f"fit --model DPOModule --model.pretrained {llama} --data PreferenceData --model.optimizer.lr 0.01"
    line += f" --data.sources {tiny.write('short.jsonl', pairs)} --data.val_sources short.jsonl"
    for loss in ("orpo", "sigmoid"):
        assert command(f"{line} --model.loss {loss} --trainer.default_root_dir {loss}") == 0

    found, _ = evaluate("orpo sigmoid")

    for folder, entry in zip((llama, "orpo/model", "sigmoid/model"), found["models"], strict=True):
        model = AutoModelForCausalLM.from_pretrained(folder)
        scores = [[plain.answer_score(model, row, side) for side in ("chosen", "rejected")] for row in pairs]
        means = np.array([[(total / tokens).item() for total, tokens in sides] for sides in scores])
        assert entry["metrics"]["preference_per_token"] == np.mean(means[:, 0] > means[:, 1])
    assert found["models"][1]["differences"]["reward_accuracy"]["high"] < 0
    of_orpo, of_dpo = found["verdicts"]
    assert "preference per token went from" in of_orpo and "reward accuracy" not in of_orpo
    assert "preference accuracy went from" in of_dpo


@pytest.mark.slow
def test_documents_get_a_loss_alone(llama, evaluate):
    rows = tiny.write("texts.jsonl", [{"text": f"text number {number}"} for number in range(6)])
    assert (
        command(f"fit --model.pretrained {llama} --data.sources {rows} --data.holdout 2 --trainer.default_root_dir r")
        == 0
    )

    found, _ = evaluate("r")

    assert command(f"predict r {rows} continued.jsonl --max_new_tokens 1") == 0
    assert found["models"][1]["metrics"] == {"loss": pytest.approx(board("r")["val/loss"][1], abs=1e-5)}


@pytest.mark.slow
def test_runs_that_cannot_be_judged_or_compared_are_refused_with_the_remedy(routed, llama, fit, capsys):
    fit("all", "--data.holdout 0")
    fit("foreign", f"--model.pretrained {tiny.saved('foreign-base', seed=1)}")
    fit("changed")
    write_csv("bare.csv", [{"Subject": "a", "Team": "b"}])
    tiny.write("predictions.jsonl", TICKETS)
    refusals = {
        "all": "all has no held-out rows; give rows that it has not seen with --data FILE",
        f"{routed} all": "cannot be compared: all was trained on 12 of the 12 rows",
        f"{routed} foreign": "cannot be compared with one base",
        f"{routed} --split test": "has no test rows",
        f"{routed} --data bare.csv": 'names "Message", which is no column',
        f"{routed} --data predictions.jsonl --output .": "is also the input",
        f"{routed} --metric nowhere.f": "the metric nowhere.f cannot be imported",
        llama: "is not the folder of a run",
    }
    for arguments, message in refusals.items():
        assert command(f"evaluate {arguments}") == 1
        assert message in capsys.readouterr().err

    write_csv("tickets.csv", TICKETS[1:])
    assert command("evaluate changed") == 1
    assert "has changed since it was trained" in capsys.readouterr().err
