from pathlib import Path

import pytest
import yaml

from tests import plain, tiny
from tests.running import board, command

pytestmark = pytest.mark.usefixtures("rows")


def test_it_foretells_the_run_and_neither_loads_weights_nor_writes_a_folder(check, rows):
    tiny.write("chats.jsonl", [*rows, {"messages": [{"role": "user", "content": "hello?"}]}])
    arguments = f"--model.pretrained {tiny.saved('model')} --data.sources chats.jsonl --data.global_batch_size 4"
    arguments += " --data.holdout 1 --trainer.max_epochs 2 --trainer.default_root_dir run"
    weights = Path("model/model.safetensors").rename("aside")
    Path("model/model.safetensors").write_text("unreadable")

    found = check(arguments)

    assert found["ok"] and not Path("run").exists()
    assert found["rows"] == {"read": 11, "kept": 10, "dropped": {"no answer": 1}, "truncated": 0}
    assert found["memory_gb"] == pytest.approx(sum(found["memory_parts_gb"].values()), abs=0.01)
    weights.replace("model/model.safetensors")
    assert command(f"fit {arguments}") == 0
    assert found["steps"] == max(board("run")["train/loss"]) == 6
    assert "holds a run already" in check(arguments)["problems"][0]


def test_the_largest_pass_of_several_epochs_is_a_card_s_share_of_a_step(check, llama, rows):
    arguments = f"--model.pretrained {llama} --data.sources chats.jsonl --data.global_batch_size 4"

    found = check(f"{arguments} --trainer.max_epochs 2 --trainer.devices 4 --device-memory 80GB")

    assert found["largest_micro_batch"] < max(len(plain.encode(row["messages"])[0]) for row in rows)


def test_a_kernel_that_the_device_lacks_is_a_problem(check, llama):
    (problem,) = check(f"--model.pretrained {llama} --data.sources chats.jsonl --model.attention flash")["problems"]

    assert "it needs a CUDA device" in problem


def test_all_problems_come_at_once_also_from_fit(check, capsys):
    arguments = """--model DPOModule --data PreferenceData --model.pretrained ./no-model
        --model.reference ./no-reference --model.adapters [one,two]
        --data.sources [a.jsonl,b.jsonl] --data.features absent.pth --ckpt_path gone.ckpt"""
    names = ["no-model", "no-reference", "one is not", "two is not", "a.jsonl", "b.jsonl", "absent.pth", "gone.ckpt"]

    problems = check(arguments)["problems"]
    assert command(f"fit {arguments}") == 1

    said = capsys.readouterr().err
    assert [sum(name in problem for problem in problems) for name in names] == [1] * len(names)
    assert all(name in said for name in names)
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--trainer.accelerator cuda --trainer.devices 64", "needs 64 CUDA devices"),
        ("--trainer.accelerator cpu --trainer.precision 16-mixed", "a CPU cannot train in 16-mixed"),
        ("--trainer.strategy fsdp --model.tuning Rotation", "Rotation cannot run under fsdp"),
        ("--trainer.strategy fastest", 'trainer.strategy "fastest" is unknown'),
        ("--model.tuning Rotation --model.tuning.max_active_params 10", "the least budget that works"),
        ("--validation.every_n_steps 2", "no validation rows"),
        ("--checkpoint.every_n_steps 1 --checkpoint.keep 10000000000 --trainer.max_steps 10000000000", "of disk"),
        ("--device-memory plenty", "a size such as 80GB"),
        ("--data.bogus 1", "there is no setting"),
    ],
)
def test_what_would_stop_a_run_is_a_problem(arguments, problem, check, llama):
    (found,) = check(f"--model.pretrained {llama} --data.sources chats.jsonl {arguments}")["problems"]

    assert problem in found


def test_a_dry_run_prints_a_config_with_the_plan_and_trains_nothing(llama, capsys):
    assert (
        command(f"fit --model.pretrained {llama} --data.sources chats.jsonl --data.global_batch_size 4 --dry-run") == 0
    )

    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["model"]["init_args"]["optimizer"]["lr"] == 2e-5
    assert "# Steps    3, each of 4 examples" in printed
    assert not Path("runs").exists()
