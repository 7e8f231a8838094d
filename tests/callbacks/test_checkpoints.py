import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import plain, ranks, tiny
from tests.running import board, command, weights

pytestmark = pytest.mark.usefixtures("rows")


@pytest.fixture
def fit(llama):
    return f"""fit --model.pretrained {llama} --data.sources chats.jsonl --data.global_batch_size 2
        --model.optimizer.lr 0.03 --model.schedule.name constant --trainer.default_root_dir run"""


@pytest.fixture
def overfitting(fit):
    """Its validation loss falls at first, and then rises."""
    tiny.write("val.jsonl", [{"prompt": "red", "completion": "sky is QUITE Blue"}])
    return f"{fit} --data.val_sources val.jsonl --validation.every_n_steps 1 --trainer.max_steps 12"


def saved():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


def test_the_last_few_and_the_best_are_kept_and_the_best_can_be_the_export(overfitting):
    assert command(f"{overfitting} --checkpoint.every_n_steps 3 --export.checkpoint best") == 0

    losses = board("run")["val/loss"]
    best = min(losses, key=losses.get)
    assert 1 <= best < 9
    assert saved() == ["best.ckpt", "last.ckpt", "step-000009.ckpt", "step-000012.ckpt"]
    assert torch.load("run/checkpoints/best.ckpt")["global_step"] == best
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "sky is QUITE Blue"}]
    exported = plain.sft_loss(AutoModelForCausalLM.from_pretrained("run/model"), [{"messages": chat}])
    assert exported.item() == pytest.approx(losses[best], abs=1e-5)


def test_without_validation_rows_a_checkpoint_that_is_due_at_an_epoch_s_end_is_saved(fit):
    assert command(f"{fit} --checkpoint.every_n_steps 5 --trainer.max_steps 6 --export.model false") == 0

    assert saved() == ["last.ckpt", "step-000005.ckpt", "step-000006.ckpt"]


def test_early_stopping_keeps_its_count_through_a_resume(overfitting, capsys):
    patient = f"{overfitting} --validation.patience 3 --ckpt_path last"
    assert command(f"{patient} --trainer.default_root_dir unbroken") == 0
    losses = board("unbroken")["val/loss"]
    assert max(losses) == min(losses, key=losses.get) + 3 < 12

    assert command(f"{patient} --trainer.max_steps {max(losses) - 1}") == command(patient) == command(patient) == 0

    assert board("run")["val/loss"] == losses
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)
    assert "Stopped early" in capsys.readouterr().err


@pytest.mark.slow
def test_resuming_a_run_that_stopped_early_keeps_the_settings_that_it_was_trained_with(overfitting):
    patient = f"{overfitting} --validation.patience 1 --ckpt_path last"

    assert command(patient) == command(f"{patient} --model.optimizer.lr 0.375") == 0

    for file in ("config.yaml", "model/README.md"):
        assert "lr: 0.03" in Path("run", file).read_text()


def test_checkpoints_can_be_off_and_validation_capped(fit, llama, rows):
    assert (
        command(f"{fit} --trainer.enable_checkpointing false --data.val_sources chats.jsonl --data.max_val_examples 1")
        == 0
    )

    model = AutoModelForCausalLM.from_pretrained("run/model")
    assert min(abs(plain.sft_loss(model, [row]).item() - board("run")["val/loss"][5]) for row in rows) < 1e-5
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize("damage", ["cut short", "a flipped byte", "gone"])
@pytest.mark.slow
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(damage, fit, capsys):
    assert command(f"{fit} --checkpoint.every_n_steps 2") == 0
    before, last = shutil.move("run/model", "before/model"), Path("run/checkpoints/last.ckpt")
    content = bytearray(last.read_bytes())
    content[len(content) // 2] ^= 1
    if damage == "gone":
        last.unlink()
    else:
        last.write_bytes(content[:-100] if damage == "cut short" else content)

    assert command(f"{fit} --ckpt_path last") == 0

    assert ("falling back to step-000004.ckpt" in capsys.readouterr().err) == (damage != "gone")
    torch.testing.assert_close(weights("run"), weights(Path(before).parent), rtol=0, atol=0)


def test_resuming_with_another_model_is_refused(fit, capsys):
    assert command(f"{fit} --trainer.max_steps 1") == 0

    assert command(f"{fit} --ckpt_path last --model.pretrained {tiny.saved('other', seed=1)}") == 1
    assert "the model was" in capsys.readouterr().err


@pytest.mark.slow
def test_a_save_that_finds_no_room_leaves_the_earlier_checkpoints(fit):
    assert command(f"{fit} --trainer.max_steps 2") == 0

    assert ranks.finish([ranks.start(partial(ranks.with_small_files, f"{fit} --ckpt_path last"))]) == [1]

    assert "could not be written" in Path("process.log").read_text()
    assert saved() == ["last.ckpt", "step-000002.ckpt"]
    assert command(f"{fit} --ckpt_path last") == 0


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung").absolute(),)


@pytest.mark.parametrize(
    "write", [torch.save, lambda trap, path: Path(path).write_bytes(pickle.dumps(trap))], ids=["zip", "bare"]
)
@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("trap.ckpt", "--ckpt_path trap.ckpt"),
        ("trap.pth", "--data.features trap.pth"),
        ("base/pytorch_model.bin", "--model.pretrained base"),
        ("adapter/adapter_model.bin", "--model.adapters adapter"),
    ],
)
def test_no_file_gets_to_run_code(file, arguments, write, fit, llama):
    shutil.copytree(llama, "base", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text('{"peft_type": "LORA", "target_modules": ["q_proj"]}')
    write({"weight": Trap()}, file)

    assert command(f"{fit} {arguments}") == 1
    assert not Path("sprung").exists()
