"""Nothing that only watches a run can cost it."""

import io
import os
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from lit_llm import DPOModule, PreferenceData, Run, SFTData, SFTModule
from tests import ranks, tiny
from tests.running import Curves, board, command

pytestmark = pytest.mark.usefixtures("rows")
needs_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture
def line(llama):
    return f"""fit --model.pretrained {llama} --data.sources chats.jsonl --data.global_batch_size 4
        --trainer.default_root_dir run"""


def assert_finished():
    assert Path("run/checkpoints/step-000003.ckpt").exists() and Path("run/model/config.json").exists()


def with_closed_pipes(line, descriptors):
    for descriptor in descriptors:
        reading, writing = os.pipe()
        os.dup2(writing, descriptor)
        os.close(reading)
    return command(line)


@pytest.mark.slow
@pytest.mark.parametrize("descriptors", [[1], [1, 2]], ids=["output", "both"])
def test_a_closed_pipe(descriptors, line):
    assert ranks.finish([ranks.start(partial(with_closed_pipes, line, descriptors))]) == [0]

    assert_finished()
    assert Path("process.log").read_text().count("cannot be written") == (descriptors == [1])


@needs_full_disk
def test_a_full_disk_under_tensorboard(line, monkeypatch, capsys):
    real_open = Path.open

    def open_on_full_disk(path, *args, **kwargs):
        return real_open(Path("/dev/full") if "tfevents" in path.name else path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_on_full_disk)

    assert command(line) == 0

    assert_finished()
    assert capsys.readouterr().err.count("No space left") == 1


def test_a_callback_can_still_write_through_the_logger_s_experiment(llama):
    class Adding(SFTModule):
        def on_train_end(self):
            self.logger.experiment.add_scalar("own", 2.5, 1)

    Run(Adding(llama), SFTData("chats.jsonl"), "run", export={"model": False}).fit()

    assert board("run")["own"] == {1: 2.5}


def test_a_logger_of_the_user_s_that_fails(llama, capsys):
    class Failing(Curves):
        def log_metrics(self, *_, **__):
            raise ConnectionError("the server is away")

    Run(SFTModule(llama), SFTData("chats.jsonl", global_batch_size=4), "run", trainer={"logger": Failing()}).fit()

    assert_finished()
    assert capsys.readouterr().err.count("the server is away") == 1


def test_an_output_whose_code_page_lacks_a_character(line):
    """As a pipe has on Windows."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)

    with redirect_stdout(output):
        assert command(f"{line} --data.holdout 1 --validation.prompts [空] --validation.max_new_tokens 1") == 0

    assert_finished()
    assert rb"> \u7a7a" in output.buffer.getvalue()


def test_a_prompt_that_cannot_be_answered(line, capsys):
    asking = f"--data.holdout 1 --validation.every_n_steps 1 --validation.prompts [{'x' * 600}]"

    assert command(f"{line} --model.pretrained {tiny.saved('gpt2', 'gpt2')} {asking}") == 0

    assert_finished()
    assert capsys.readouterr().err.count("validation.prompts cannot be answered") == 1


def test_a_reference_cache_that_cannot_be_written(llama, pairs, capsys):
    Path("cache").mkdir()
    Path("cache/reference").touch()

    Run(DPOModule(llama), PreferenceData("pairs.jsonl", global_batch_size=4), "run").fit()

    assert_finished()
    assert capsys.readouterr().err.count("cannot be cached") == 1


@needs_full_disk
def test_a_full_disk_under_the_tokenizer_s_export_says_how_to_export_again(line, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        save = lambda tokenizer, _: Tokenizer.save(tokenizer.backend_tokenizer, "/dev/full")  # noqa: E731
        patch.setattr(PreTrainedTokenizerFast, "save_pretrained", save)
        patch.setattr("lit_llm.export.tokenizer_files._loaded", lambda *_: None)  # so that it is written anew
        assert command(line) == 1

    said, advice = capsys.readouterr().err.split("To export it again:")
    assert "No space left" in said
    assert command(advice.strip().removeprefix("lit-llm")) == 0
