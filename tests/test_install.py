"""The package as pip installs it, away from the checkout. Its dependencies are those of this environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import board

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def run(*arguments, **environment):
    done = subprocess.run(arguments, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def as_wheel():
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", "wheels", ROOT)
    (wheel,) = Path("wheels").iterdir()
    return wheel


def as_git_url():
    """A repository of the files as they are now, committed or not."""
    for name in ("lit_llm", "configs"):
        shutil.copytree(ROOT / name, f"repository/{name}")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, "repository")
    git = ["git", "-C", "repository", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *arguments, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{Path('repository').resolve().as_uri()}"


@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_an_installed_copy_trains_quietly_and_has_the_recipes(packaged, llama, rows, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--target", site, packaged())

    def installed(*arguments):
        return run(*arguments, PYTHONPATH=str(site))

    assert installed(sys.executable, "-c", "import lit_llm; print(lit_llm.__file__)").stdout.startswith(str(site))
    assert "quickstart" in installed(site / "bin/lit-llm", "recipes").stdout
    for pattern in ("*.jinja", "*.jsonl"):
        shipped, own = ({path.name for path in (home / "lit_llm").rglob(pattern)} for home in (site, ROOT))
        assert shipped == own

    said = installed(site / "bin/lit-llm", "fit", "--model.pretrained", llama, "--data.sources", "chats.jsonl").stderr

    assert said == "chats.jsonl: format messages; 10 rows read, 10 kept\n"
    (folder,) = Path("runs").iterdir()
    assert list(board(folder)["train/loss"]) == [1]
    assert (folder / "model/model.safetensors").exists()
