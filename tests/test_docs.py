"""The manual's links lead somewhere, and its examples work."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from lit_llm.cli.main import COMMANDS
from lit_llm.cli.parsing import CommandLine
from tests.ranks import on_ranks
from tests.running import command

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_the_project_s_paths_exist(page):
    text = page.read_text(encoding="utf-8")

    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"
    for path in re.findall(r"(?<![\w./])(?:configs|examples|scripts|tests)/[\w./-]*\w", text):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("index", [ROOT / "README.md", ROOT / "docs/index.md"], ids=lambda page: page.name)
def test_every_page_is_listed(index):
    targets = re.findall(r"\]\(([\w/-]+\.md)\)", index.read_text(encoding="utf-8"))

    assert {index.parent / target for target in targets} == set(PAGES[1:]) - {index}


def test_the_index_names_every_command():
    named = re.findall(r"`(\w+)`", (ROOT / "docs/index.md").read_text(encoding="utf-8"))

    assert set(named) == set(COMMANDS)


def test_the_reference_is_what_the_code_says():
    page = runpy.run_path(str(ROOT / "scripts/reference.py"))["page"]()

    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == f"{page}\n", "run scripts/reference.py"


def commands(page):
    """The `lit-llm` lines of a page, without the program's name."""
    text = "".join(blocks(page, "bash") + blocks(page, "sh")).replace("\\\n", " ")
    for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE):
        text = text.replace(f"${name}", value)
    return re.findall(r"(?:^|^srun .*)lit-llm (.*)", text, re.MULTILINE)


def pages_with(examples):
    return pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)


# These need a cluster, an account, a large model or other data. Other tests run their like, on ranks and mocks.
ELSEWHERE = re.compile(r"num_nodes|^push|hub_repo|wandb|clips\.pth|alpaca_en_demo|pretrained (smollm3|shapes)")


@pytest.fixture
def checkout(llama):
    """The shipped configs, a user's rows, and a tiny model in the place of the real one."""
    shutil.copytree(ROOT / "configs", "configs")
    shutil.copytree(ROOT / "examples", "examples")
    Path(MODEL).parent.mkdir()
    Path(MODEL).symlink_to(llama)
    Path(TEACHER).symlink_to(llama)
    (row,) = blocks(ROOT / "docs/quickstart.md", "json")
    Path("chats.jsonl").write_text(row)


@pages_with(lambda page: [line for line in commands(page) if line.startswith("fit") and ELSEWHERE.search(line)])
def test_each_fit_command_that_cannot_run_here_is_understood(page, checkout):
    shutil.copy("configs/quickstart.yaml", "my.yaml")

    for line in commands(page):
        if line.startswith("fit"):
            assert CommandLine("fit", shlex.split(line)[1:]).model.source.name


@pytest.mark.slow
@pages_with(lambda page: [line for line in commands(page) if not ELSEWHERE.search(line)])
def test_a_page_s_commands_run_in_turn_after_the_quickstart(page, checkout):
    assert command("fit --config configs/quickstart.yaml --trainer.max_epochs 1") == 0

    for line in commands(page):
        if "--trainer.devices 2" in line:
            on_ranks(2, line)
        elif not ELSEWHERE.search(line):
            assert command(line) == 0, line


@pytest.mark.slow
@pages_with(lambda page: blocks(page, "python") and page.name != "tracking.md")  # which the trackers' tests seal off
def test_the_python_examples_run(page, checkout):
    for example in blocks(page, "python"):
        names = {"__name__": "__main__"}

        exec(example, names)

        assert names["module"].source.name == MODEL
        assert ".fit(" not in example or names["module"].history.state.step == 2


@pytest.mark.slow
@pages_with(lambda page: blocks(page, "yaml"))
def test_the_settings_that_a_page_shows_are_understood(page, checkout):
    for example in map(yaml.safe_load, blocks(page, "yaml")):
        if group := {"tuning": "model", "sources": "data"}.get(next(iter(example))):
            example = {group: example}
        Path("example.yaml").write_text(yaml.safe_dump(example))

        cli = CommandLine("fit", ["--config=configs/quickstart.yaml", "--config=example.yaml"])

        assert cli.as_given() != CommandLine("fit", ["--config=configs/quickstart.yaml"]).as_given()
