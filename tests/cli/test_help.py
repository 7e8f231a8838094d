import re
import shlex
from pathlib import Path

import pytest

from lit_llm.cli.main import main
from lit_llm.cli.parsing import CommandLine


def help_of(arguments, capsys):
    with pytest.raises(SystemExit) as ending:
        main(arguments.split())
    assert ending.value.code == 0
    return capsys.readouterr().out


def test_the_help_is_short_and_each_example_in_it_is_understood(llama, capsys):
    text = help_of("fit --help", capsys)

    assert len(text.splitlines()) <= 80 and max(map(len, text.splitlines())) <= 100
    assert "--dry-run" in text and "--help-all" in text
    examples = re.findall(r"^  (--(?!model.help|model DPO)\w+\.\S+ (?:'.*'|\S+))", text, re.MULTILINE)
    Path("prompt.txt").write_text("Be brief.")
    cli = CommandLine("fit", [*shlex.split(" ".join(examples)), f"--model.pretrained={llama}"])
    assert len(examples) > 20
    assert cli.datamodule.sources["train"][0]["columns"]["prompt"] == "{Subject}: {Message}"


def test_help_all_has_every_setting_of_the_reference(capsys):
    text = help_of("check --help-all", capsys)

    reference = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")
    names = re.findall(r"^\| `(\w+)`", reference, re.MULTILINE)
    assert len(names) > 150
    assert [name for name in names if not re.search(rf"^  (--\S+\.)?{name} ", text, re.MULTILINE)] == []
    assert "--trainer.num_nodes" in text and "--json" in text


def test_a_class_s_help_is_still_its_own(capsys):
    assert "label_smoothing" in help_of("fit --model.help DPOModule", capsys)
