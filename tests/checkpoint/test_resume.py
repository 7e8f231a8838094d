"""A start in a run folder reaches the unbroken run's weights, or is refused, or names what has changed."""

import os
import re
import shutil
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from transformers import AutoModelForCausalLM

from lit_llm import Run, SFTData, SFTModule, UserError
from tests import plain, tiny, video
from tests.running import board, command, contents, fit, weights

pytestmark = pytest.mark.usefixtures("rows")

RELEASED = Path(__file__).parents[1] / "fixtures/format-1-runs"
BY_FOLDER = "fit --trainer.default_root_dir run --ckpt_path last"


class Signal(L.Callback):
    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


class Killed(BaseException):
    pass


class Kill(Signal):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            raise Killed


def signal_in(step):
    return f"--trainer.callbacks+={__name__}.Signal --trainer.callbacks.step {step}"


@pytest.fixture
def line(llama):
    """Three steps an epoch."""
    return f"""{BY_FOLDER} --model.pretrained {llama} --data.sources chats.jsonl --data.global_batch_size 4
        --model.optimizer.lr 0.03 --model.schedule.name constant --export.compare false"""


def assert_unbroken(arguments):
    assert command(f"{arguments} --trainer.default_root_dir unbroken") == 0
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_a_longer_run_that_is_repeated_takes_no_step(line, capsys):
    longer = f"{line} --trainer.max_epochs 2"
    assert command(line) == command(longer) == 0
    assert (
        "from step 4, the number of steps was 3 and is 6 (trainer.max_epochs was 1 and is 2)" in capsys.readouterr().err
    )

    assert command(longer) == 0

    assert "complete already" in capsys.readouterr().out
    assert list(board("run")["train/loss"]) == [1, 2, 3, 4, 5, 6]
    assert_unbroken(longer)


def test_a_signal_in_an_epoch_s_last_step_changes_nothing(line):
    longer = f"{line} --trainer.max_epochs 2"

    assert [command(f"{longer} {signal_in(3)}"), command(longer), command(longer)] == [143, 0, 0]

    assert_unbroken(longer)


def test_a_shorter_run_takes_no_step_and_says_whose_weights_it_has(line, capsys):
    assert command(f"{line} --trainer.max_epochs 3") == command(line) == 0

    said = capsys.readouterr().err
    assert "steps was 9 and is 3" in said and "the weights stay those of step 9" in said


def test_a_fast_dev_run_leaves_nothing_for_the_real_run_to_resume(line):
    assert command(f"{line} --trainer.fast_dev_run true") == 0
    assert not Path("run").exists()

    assert command(line) == command(f"{line} --trainer.fast_dev_run true") == 0

    assert_unbroken(line)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ("--trainer.limit_train_batches 2", "", r"trainer.limit_train_batches.* was 2 and is 3"),
        ("", "--data.max_length 60", "data.max_length was 512 and is 60"),
        ("", "--model.optimizer.args '{amsgrad: true}'", "optimizer.args.amsgrad was False and is True"),
        ("", "--seed_everything 1", "seed_everything was 42 and is 1"),
    ],
)
def test_a_refusal_names_the_setting_and_leaves_the_folder_as_it_was(first, second, named, line, capsys, check):
    assert command(f"{line} {first}") == 0
    before = contents("run")

    assert command(f"{line} {second} --trainer.max_epochs 2") == 1

    assert re.search(f"{named}.*another trainer.default_root_dir", capsys.readouterr().err)
    assert re.search(named, check(f"{line.removeprefix('fit')} {second}")["problems"][0])
    assert contents("run") == before


def test_other_weights_are_refused_before_anything_is_written(line):
    assert command(line) == 0
    before = contents("run")

    assert command(f"{line} --model.pretrained {tiny.saved('other', seed=1)} --trainer.max_epochs 2") == 1

    assert contents("run") == before


def test_max_time_says_why_the_run_stopped_and_the_repeat_goes_on(line, capsys):
    validated = f"{line} --data.val_sources chats.jsonl --export.checkpoint best --validation.patience 1"
    timed = f"{validated} --trainer.max_epochs 1 --trainer.max_time '{{microseconds: 1}}'"

    assert command(timed) == 0
    assert "stopped after step 1 of 3, because trainer.max_time ran out" in capsys.readouterr().err
    assert command(timed) == command(timed) == 0

    assert_unbroken(validated)


def test_a_change_applies_from_the_resumed_step_and_is_told_again_later(line, capsys):
    changed = f"{line} --trainer.max_epochs 2 --model.optimizer.lr 0.5 --trainer.gradient_clip_val 2"
    assert command(f"{line} --trainer.max_epochs 2 {signal_in(2)}") == 143

    assert command(changed) == 0
    at_once = capsys.readouterr().err
    assert command(changed) == 0

    assert list(board("run")["train/lr"].values()) == pytest.approx([0.03] * 2 + [0.5] * 4)
    for text in (at_once, capsys.readouterr().err, Path("run/model/README.md").read_text()):
        assert "from step 3, optimizer.lr was 0.03 and is 0.5" in text
        assert "from step 3, trainer.gradient_clip_val was 1.0 and is 2" in text


def test_another_dpo_loss_or_beta_is_named(llama, pairs, capsys):
    dpo = f"{BY_FOLDER} --model DPOModule --model.pretrained {llama} --data PreferenceData --data.sources pairs.jsonl"
    assert command(f"{dpo} --export.model false") == 0

    assert command(f"{BY_FOLDER} --model.beta 0.5 --model.loss hinge --trainer.max_epochs 2") == 0

    said = capsys.readouterr().err
    assert "model.beta was 0.1 and is 0.5" in said and "model.loss was sigmoid and is hinge" in said


def test_the_best_is_judged_on_one_set_of_rows(line, capsys):
    """No loss on the new row comes near the best on the old ones."""
    best = f"{line} --export.checkpoint best --validation.every_n_steps 1"
    row = {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "QZXJ#@KW"}]}
    assert command(f"{best} --data.val_sources chats.jsonl") == 0

    assert command(f"{best} --data.val_sources {tiny.write('new.jsonl', [row])} --trainer.max_epochs 2") == 0

    assert "validation rows was 10 and is 1" in capsys.readouterr().err
    losses = board("run")["val/loss"]
    exported = plain.sft_loss(AutoModelForCausalLM.from_pretrained("run/model"), [row]).item()
    assert losses[3] < exported == pytest.approx(min(losses[4], losses[5], losses[6]), abs=1e-5)
    assert torch.load("run/checkpoints/earlier-best.ckpt")["global_step"] <= 3


def test_the_best_of_a_killed_start_with_another_rate_is_not_exported_in_silence(line, capsys):
    slow = f"{line} --data.val_sources chats.jsonl --validation.every_n_steps 1 --export.checkpoint best"
    slow += " --model.optimizer.lr 1e-5"
    assert command(f"{slow} {signal_in(1)}") == 143
    with pytest.raises(Killed):
        command(f"{slow} --model.optimizer.lr 0.01 --trainer.callbacks+={__name__}.Kill --trainer.callbacks.step 3")
    capsys.readouterr()

    assert command(slow) == 0

    assert "from step 2, optimizer.lr was 1e-05 and is 0.01" in capsys.readouterr().err


def test_a_run_that_goes_back_to_an_earlier_step_leaves_the_later_best_behind(line, capsys):
    best = f"{line} --data.val_sources chats.jsonl --validation.every_n_steps 1 --export.checkpoint best"
    assert command(f"{best} --checkpoint.every_n_steps 1 --checkpoint.keep 3") == 0
    first = torch.load("run/checkpoints/step-000001.ckpt")["state_dict"]

    assert command(f"{best} --model.optimizer.lr 0 --ckpt_path run/checkpoints/step-000001.ckpt") == 0

    assert "the best checkpoint so far, of step 1, is not in" in capsys.readouterr().err
    assert all(weight.equal(first[f"model.{name}"]) for name, weight in weights("run").items())


def test_a_best_that_was_not_kept_is_named_when_it_is_wanted(line, capsys):
    validated = f"{line} --data.val_sources chats.jsonl --validation.every_n_steps 1"
    assert command(f"{validated} --checkpoint.best false {signal_in(1)}") == 143

    assert command(f"{validated} --export.checkpoint best") == 0

    assert "the best checkpoint so far, of step 1, is not in" in capsys.readouterr().err


def test_an_earlier_start_s_model_is_not_passed_off_as_the_result(line, capsys):
    assert command(line) == 0
    capsys.readouterr()

    assert command(f"{line} --trainer.max_epochs 2 --export.model false") == 0

    said = capsys.readouterr()
    assert "run/model is from an earlier start" in said.err and "run/model" not in said.out


def run_of(module, data=None, **trainer):
    data = data or SFTData("chats.jsonl", val_sources="chats.jsonl", global_batch_size=4)
    return Run(module, data, "run", trainer=trainer, export={"model": False})


def test_a_module_that_a_trial_has_trained_is_not_taken_for_the_pretrained_one(llama, capsys):
    module = SFTModule(llama)
    run_of(module, fast_dev_run=True).fit()
    assert "has been trained already" not in capsys.readouterr().err

    run_of(module).fit("last")

    assert "has been trained already" in capsys.readouterr().err


def test_a_trained_module_is_refused_for_ray_whose_workers_would_lack_its_weights(llama):
    pytest.importorskip("ray")
    module = SFTModule(llama)
    fit(module, SFTData("chats.jsonl"))
    run = Run(module, SFTData("chats.jsonl"), "run", ray={"num_workers": 1})

    for start in (run.check, run.fit):
        with pytest.raises(UserError, match="Ray's workers load `pretrained`"):
            start()


def test_another_class_of_data_is_compared_too_and_another_class_of_module_is_named(llama, capsys):
    class OwnData(SFTData):
        pass

    class OwnModule(SFTModule):
        pass

    run_of(SFTModule(llama), max_steps=1).fit()

    with pytest.raises(UserError, match="global_batch_size was 4 and is 2"):
        run_of(SFTModule(llama), OwnData("chats.jsonl", global_batch_size=2)).fit("last")
    run_of(OwnModule(llama)).fit("last")

    assert "the module's class was SFTModule and is OwnModule" in capsys.readouterr().err


def test_a_projector_that_trained_alone_cannot_go_on_with_the_model(line, capsys):
    video.write_files()
    assert command(f"{line} --data.features clips.pth --model.projector.alone true --export.model false") == 0

    assert command(f"{line} --data.features clips.pth --trainer.max_epochs 9") == 1

    assert "projector.alone was True and is False" in capsys.readouterr().err


def test_a_run_that_lightning_s_early_stopping_ended_goes_on_only_with_more_patience(llama):
    def last_step(patience):
        stopping = EarlyStopping("val/loss", patience=patience)
        run_of(SFTModule(llama, optimizer={"lr": 0}), max_epochs=9, callbacks=[stopping]).fit("last")
        return max(board("run")["train/loss"])

    assert [last_step(1), last_step(1), last_step(2)] == [6, 6, 9]


def test_a_folder_s_config_is_used_when_only_the_model_has_moved(line, llama):
    assert command(f"{line} --model.pretrained {shutil.copytree(llama, 'base')} {signal_in(1)}") == 143
    shutil.move("base", "moved")

    assert command(f"{BY_FOLDER} --model.pretrained moved") == 0

    assert_unbroken(line)


def test_validation_rows_are_not_taken_for_the_data_that_a_fit_needs(line, llama):
    assert command(f"{line} {signal_in(1)}") == 143

    assert command(f"{BY_FOLDER} --model.pretrained {llama} --data.val_sources chats.jsonl") == 0


def test_a_run_that_max_epochs_ends_before_max_steps_says_so(line, capsys):
    assert command(f"{line} --trainer.max_epochs 1 --trainer.max_steps 5") == 0

    assert "ends at step 3, before max_steps 5, since trainer.max_epochs is 1" in capsys.readouterr().err


def test_a_checkpoint_without_an_optimizer_is_refused(llama):
    saver = ModelCheckpoint("saved", "weights", save_weights_only=True)
    fit(SFTModule(llama), SFTData("chats.jsonl"), callbacks=[saver], enable_checkpointing=True)

    with pytest.raises(UserError, match="has only weights"):
        fit(SFTModule(llama), SFTData("chats.jsonl"), ckpt_path="saved/weights.ckpt", max_epochs=2)


class RecordsMaps(L.Callback):
    def on_train_start(self, *_):
        Path("maps.txt").write_text(Path("/proc/self/maps").read_text())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_a_resumed_run_keeps_no_checkpoint_mapped_which_windows_could_not_replace(line):
    assert command(line) == command(f"{line} --trainer.max_epochs 2 --trainer.callbacks+={__name__}.RecordsMaps") == 0

    assert str(Path("run").resolve()) not in Path("maps.txt").read_text()


def test_a_released_run_is_resumed_without_a_word_of_change_unless_there_is_one(capsys):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    shutil.copytree("stopped/full", "run")
    assert command("fit --trainer.default_root_dir stopped/full --ckpt_path last") == 0
    assert " was " not in capsys.readouterr().err

    assert command(f"{BY_FOLDER} --trainer.max_steps 9 --trainer.max_epochs 9") == 0

    assert re.search(r"the learning rate of step \d was .* in a run of 9 steps", capsys.readouterr().err)


def test_the_checkpoint_that_0_1_0_wrote_for_a_requeue_is_resumed(line, capsys):
    assert command(f"{line} {signal_in(2)}") == 143
    shutil.copy("run/checkpoints/last.ckpt", "run/hpc_ckpt_1.ckpt")
    shutil.rmtree("run/checkpoints")

    assert command(line) == 0

    assert "resuming after step 2" in capsys.readouterr().out
