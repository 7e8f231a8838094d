import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lit_llm import LoRA
from tests import plain, tiny
from tests.export.mock_hub import Repo, serving
from tests.export.runs import WIDE, reloaded_logits, train
from tests.ranks import finish, start
from tests.running import command, weights

LAST = "run/checkpoints/last.ckpt"


@pytest.fixture
def run():
    return train(tiny.saved("base", **WIDE), tuning=LoRA(), checkpoint=LAST, settings={"max_steps": 1})


@pytest.mark.slow
def test_a_run_folder_gives_its_last_checkpoint_with_the_comparison_and_the_card(run, capsys):
    assert command("export run out") == 0

    torch.testing.assert_close(reloaded_logits("out"), plain.logits(run.module.model), rtol=0, atol=1e-5)
    assert "Reloaded and compared with the trained model: on 3 rows" in capsys.readouterr().out
    assert "| chats.jsonl | train |" in Path("out/README.md").read_text()


@pytest.mark.slow
def test_a_checkpoint_with_no_history_and_a_moved_base_is_exported(run, capsys):
    torch.save(torch.load(LAST) | {"callbacks": {}}, "bare.ckpt")
    shutil.move("base", "moved")

    assert command("export bare.ckpt out --adapter --pretrained moved") == 0

    assert Path("out/adapter_model.safetensors").is_file()
    assert "on 1 row" in capsys.readouterr().out


@pytest.mark.slow
def test_a_tuning_of_one_s_own_is_exported_once_it_is_named(llama, rows, monkeypatch, capsys):
    Path("mine.py").write_text("import dataclasses, lit_llm\n@dataclasses.dataclass\nclass Mine(lit_llm.Tuning): pass")
    fit = f"fit --model.pretrained {llama} --data.sources chats.jsonl --model.tuning mine.Mine"
    assert command(fit) == 1 and "PYTHONPATH" in capsys.readouterr().err
    monkeypatch.syspath_prepend(".")
    assert finish([start(f"{fit} --trainer.default_root_dir own")]) == [0]

    assert command("export own out") == 1 and "--tuning" in capsys.readouterr().err
    assert command("export own out --tuning mine.Mine") == 0
    torch.testing.assert_close(load_file("out/model.safetensors"), weights("own"), rtol=0, atol=0)


@pytest.mark.slow
def test_the_options_reach_the_export_and_the_hub(run, capsys):
    options = "--quantize int4 --dtype float16 --no_compare --license mit --metrics_repo me/runs --public"
    with serving() as hub:
        assert command(f"export {LAST} out --hub_repo me/tiny {options}") == 0

    model = AutoModelForCausalLM.from_pretrained("out")
    assert (model.is_loaded_in_4bit, model.dtype) == (True, torch.float16)
    assert {name: repo.private for name, repo in hub.repos.items()} == {
        "models/me/tiny": False,
        "datasets/me/runs": False,
    }
    assert b"license: mit" in hub.repos["models/me/tiny"].files["README.md"]
    assert "compared" not in capsys.readouterr().out


@pytest.mark.slow
def test_an_upload_that_cannot_work_is_refused_before_the_export(run, capsys):
    with serving() as hub:
        hub.repos["models/me/tiny"] = Repo(private=False)
        assert command("export run out --hub_repo me/tiny") == 1

    assert "is public" in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.slow
def test_overwriting_takes_the_flag_and_deletes_only_an_export_that_is_not_needed(run, capsys):
    assert command("export run out --no_compare") == 0
    shutil.copy(LAST, "out/mine.ckpt")
    refusals = {
        "export run out": "is not an empty folder",
        "export run run --overwrite": "holds something other than an export",
        "export run base --overwrite": "holds something other than an export",
        "export out/mine.ckpt out --overwrite": "would delete out/mine.ckpt",
    }
    for line, message in refusals.items():
        assert command(line) == 1
        assert message in capsys.readouterr().err

    assert command("export run out --overwrite --dtype bfloat16 --no_compare") == 0
    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.ckpt out", "missing.ckpt"),
        ("run out --adapter --quantize int8", "are for a merged model"),
        ("run out --public", "needs hub_repo"),
    ],
)
def test_bad_arguments_are_one_line_and_write_nothing(arguments, message, capsys):
    assert command(f"export {arguments}") == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()
