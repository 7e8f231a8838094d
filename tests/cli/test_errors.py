"""What a user can mend ends in a few lines on standard error, before anything is written."""

import json
from pathlib import Path

import pytest

from lit_llm.cli.parsing import CommandLine
from tests import tiny
from tests.running import command

SECRET = "hf_verySecret"


@pytest.fixture
def refusal(llama, rows, capsys):
    """Runs a command that must fail, and gives its message. FIT stands for a sound command."""

    def run(line):
        code = command(line.replace("FIT", f"fit --model.pretrained {llama} --data.sources chats.jsonl"))
        out, err = capsys.readouterr()
        _, _, message = err.partition("Error: ")
        assert (code, out) == (1, "")
        assert 0 < len(message) < 400 and message.count("\n") <= 3
        assert "Traceback" not in err and SECRET not in err
        assert not Path("runs").exists()
        return message

    return run


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train", 'there is no command "train"; the commands are fit'),
        ("fit --data.sources chats.jsonl", "model.pretrained is not set"),
        ("fit --model.pretrained any", "no data was given"),
        ("FIT --data.sources chat.jsonl", "chat.jsonl: no such file or folder; did you mean chats.jsonl?"),
        ("FIT --data.sources [chats.jsonl,other.jsonl]", "other.jsonl: no such file"),
        ("FIT --model.pretrained ./nowhere", "there is no model folder ./nowhere"),
        ("FIT --config /nowhere/my.yaml", "there is no config file /nowhere/my.yaml"),
        ("FIT --ckpt_path none.ckpt", "there is no checkpoint none.ckpt"),
        ("FIT --validation.every_n_steps 5", "no validation rows"),
        ("FIT --data.max_length 2", "chats.jsonl has nothing to score: 10 rows read, 0 kept"),
    ],
)
def test_what_is_missing_is_named(line, cause, refusal):
    assert cause in refusal(line)


def test_a_name_that_is_neither_a_folder_nor_on_the_hub_is_named(refusal, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    assert "cannot load the model nobody/nothing" in refusal("FIT --model.pretrained nobody/nothing")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.hold_out 2", "there is no setting data.hold_out; did you mean holdout?"),
        ("--trainer.max_step 2", "there is no setting trainer.max_step; did you mean max_steps?"),
        ("--model.optimizer.moment 1", "there is no setting model.optimizer.moment; did you mean momentum?"),
        ("--checkpoint.kept 1", "there is no setting checkpoint.kept; did you mean keep?"),
        ("--model.tuning.r 4", "model.tuning.r needs a tuning first, as in --model.tuning LoRA"),
        ("--model.tuning lora", 'model.tuning: there is no class "lora"; did you mean LoRA?'),
        ("--trainer.max_steps many", "trainer.max_steps must be a whole number, not many"),
        ("--model.optimizer.lr fast", "model.optimizer.lr must be a number, not fast"),
        ("--data.overflow wrap", "data.overflow must be one of truncate, drop, not wrap"),
        ("--model.optimizer.lr -1", "optimizer.lr must be 0 or more, not -1.0"),
        ("--model ORPOModule", 'model: there is no class "ORPOModule"; ORPO is --model DPOModule --model.loss orpo'),
        ("--trainer.callbacks Foo", 'trainer.callbacks: there is no class "Foo"'),
        ("--seed_everything x", "seed_everything must be true or false, or a whole number, not x"),
        ("--model.optimizer sgd", "model.optimizer is a group of settings, as in --model.optimizer.name sgd"),
        ("--data.sources a b", "b follows no option; write several values as '[a, b]', and put a glob in quotes"),
        ("--data.sources '[a, {path: b, weight: x}]'", "data.sources: a source's weight must be a number"),
        (
            f"--data.sources '[{{path: a/b, token: {SECRET}]'",
            "sources is not valid YAML; write it as in '[a.csv, {path: b.csv}]'",
        ),
    ],
)
def test_a_wrong_option_is_named_in_one_line(option, message, refusal):
    assert refusal(f"FIT {option}") == message + "\n"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("trainr: {max_steps: 1}", "there is no setting trainr; did you mean trainer?"),
        ("trainer: {max_step: 1}", "there is no setting trainer.max_step; did you mean max_steps?"),
        (
            "model: {tuning: {class_path: LoRA, r: 1}}",
            "model.tuning: beside class_path, the settings go under init_args",
        ),
        ("model: {init_args: {optimiser: {lr: 1}}}", "there is no setting model.optimiser; did you mean optimizer?"),
        ("model: {tuning: {class_path: LoRA, init_args: {alfa: 1}}}", "model.tuning.alfa; did you mean alpha?"),
        ("data: {shuffle: sometimes}", "data.shuffle must be true or false, not sometimes"),
        (f"data: {{sources: [{{path: a/b, token: {SECRET}, splits: x}}]}}", 'no key "splits"; did you mean split?'),
        (f"data: {{sources: [{{path: a/b, token: {SECRET}, sample: all}}]}}", "sample must be a whole number"),
        (f"data: {{sources: [{{token: {SECRET}}}]}}", "a source needs a path"),
        ("trainer:\n  max_steps: 1\n max_epochs: 1", "my.yaml, line 3: this is not valid YAML"),
        (f"data:\n  sources: [{{token: {SECRET}, path: 'a}}]", "this is not valid YAML"),
        ("- fit", "my.yaml holds no settings"),
        ("model: {class_path: }", "model.class_path is empty"),
        ("model: {class_path: SFTModule.}", 'there is no class "SFTModule."; did you mean SFTModule?'),
        ("trainer: 3", "my.yaml, line 1: trainer is a group of settings"),
        ("trainer:\nseed_everything: 1", "my.yaml, line 1: trainer is a group of settings"),
        ("export: false", "my.yaml, line 1: export is a group of settings"),
        ("export: {quantise: int8}", "there is no setting export.quantise; did you mean quantize?"),
        ("traking: {csv: true}", "there is no setting traking; did you mean tracking?"),
    ],
)
def test_a_fault_in_a_config_file_is_named_and_no_token_is_shown(config, cause, refusal):
    Path("my.yaml").write_text(config)

    assert cause in refusal("FIT --config my.yaml")


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ("trainer: {max_steps: 1}\nseed_everything: 1\ntrainer: {devices: 1}", "line 3: trainer is given twice"),
        ("data:\n  sources:\n  - path: a\n    path: b", "line 4: path is given twice, first on line 3"),
    ],
)
def test_a_key_that_is_given_twice_is_warned_of(config, warning, capsys):
    Path("my.yaml").write_text(config)

    CommandLine("fit", ["--config=my.yaml", "--model.pretrained=any", "--data.sources=any"])

    assert f"Warning: my.yaml, {warning}" in capsys.readouterr().err


def test_a_plain_value_for_a_group_is_refused_before_a_later_option_and_in_an_argument(refusal):
    Path("my.yaml").write_text("trainer: 3")

    assert "trainer is a group of settings" in refusal("FIT --config my.yaml --trainer.max_steps 1")
    assert "trainer is a group of settings" in refusal("FIT --config '{trainer: 3}'")


def test_a_config_may_override_a_merged_key_and_keep_a_group_in_another_file():
    Path("trainer.yaml").write_text("max_steps: 7")
    Path("my.yaml").write_text(
        "{model: {pretrained: any}, data: {sources: [&a {path: a}, {<<: *a, path: b}]}, trainer: trainer.yaml}"
    )

    cli = CommandLine("fit", ["--config", "my.yaml"])

    assert (cli.datamodule.sources["train"], cli.config.trainer.max_steps) == ([{"path": "a"}, {"path": "b"}], 7)


def test_of_several_configs_the_broken_one_is_named(refusal):
    Path("sound.yaml").write_text("validation: {prompts: [Why not?]}")  # PyYAML's Python loader stumbles on the mark
    Path("broken.yaml").write_text("trainer:\n  max_steps: 1\n max_epochs: 1")

    assert refusal("FIT --config sound.yaml --config broken.yaml").startswith("broken.yaml, line 3")


def test_a_config_that_powershell_saved_as_utf16_is_refused(refusal):
    Path("my.yaml").write_text("trainer: {max_steps: 1}", encoding="utf-16")

    assert "UTF-8" in refusal("FIT --config my.yaml")


def test_a_validation_interval_beyond_the_epoch_is_refused(refusal):
    assert "validation.every_n_steps" in refusal("FIT --data.holdout 2 --trainer.val_check_interval 50")


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        ('{"messages": [', "JSON"),
        ('{"messages": [{"role": "bot", "content": "Hi"}]}', 'role "bot"'),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(third, cause, refusal, rows):
    Path("chats.jsonl").write_text("\n".join([*map(json.dumps, rows[:2]), third, json.dumps(rows[2])]))

    message = refusal("FIT")

    assert message.startswith("chats.jsonl, line 3: ") and cause in message and "skip_bad_rows" in message


def test_a_loss_that_is_not_finite_names_its_step_and_leaves_no_model(rows, capsys):
    settings = "--model.optimizer '{name: sgd, lr: 1.0e+30}' --data.global_batch_size 2 --trainer.default_root_dir run"

    assert command(f"fit --model.pretrained {tiny.saved('gpt2', 'gpt2')} --data.sources chats.jsonl {settings}") == 1

    assert "Error: the loss is nan at step 2" in capsys.readouterr().err
    assert not Path("run/model").exists()
