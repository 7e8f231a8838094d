import json
from pathlib import Path

from tests.running import command

CONFIGS = Path(__file__).parents[2] / "configs"


def test_every_config_is_listed_with_its_opening_comment(capsys):
    assert command("recipes") == 0

    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.split("\n\n")[0].splitlines())
    assert "quickstart" in listed and len(listed) == len(list(CONFIGS.rglob("*.yaml")))
    for name, summary in listed.items():
        assert (CONFIGS / f"{name}.yaml").read_text().startswith(f"# {summary}\n")


def test_a_recipe_is_printed_as_it_is_and_works_in_any_folder(llama, capsys):
    assert command("recipes quickstart") == 0
    Path("my.yaml").write_text(capsys.readouterr().out)

    assert Path("my.yaml").read_text() == (CONFIGS / "quickstart.yaml").read_text()
    assert command(f"preview --config my.yaml --model.pretrained {llama} --json --limit 1") == 0
    assert json.loads(capsys.readouterr().out)["source"] == "sample:chats"


def test_an_unknown_recipe_is_answered_with_the_known_ones(capsys):
    assert command("recipes slowstart") == 1

    out, err = capsys.readouterr()
    assert not out and 'no recipe "slowstart"' in err and "quickstart" in err
