"""The manual's links lead somewhere, and its examples work."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from lit_llm.cli.parsing import CommandLine

ROOT = Path(__file__).parents[1]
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
    for path in re.findall(r"(?<![\w./])(?:configs|scripts|tests)/[\w./-]*\w", text):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    listed = re.findall(r"\| \[[^]]+\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text(encoding="utf-8"))

    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_reference_is_what_the_code_says():
    page = runpy.run_path(str(ROOT / "scripts/reference.py"))["page"]()

    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == f"{page}\n", "run scripts/reference.py"


FITS = [
    line
    for page in PAGES
    for block in blocks(page, "bash")
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("lit-llm fit ") and "$" not in line
]


@pytest.mark.parametrize("line", FITS)
def test_each_fit_command_is_understood(line):
    shutil.copytree(ROOT / "configs", "configs")
    Path("run.yaml").write_text("{model: {init_args: {pretrained: any}}, data: {init_args: {sources: any}}}")

    assert CommandLine("fit", shlex.split(line, comments=True)[2:]).model.origin.name


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", ["training.md", "dpo.md"])
def test_the_python_examples_run(page):
    (example,) = blocks(ROOT / "docs" / page, "python")

    exec(example, names := {})

    assert names["module"].origin.name in example
