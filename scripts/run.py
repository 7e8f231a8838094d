"""Sets up a virtual environment in the checkout, if there is none yet, and runs one task in it.

    python scripts/run.py quickstart [options of lit-llm fit]
    python scripts/run.py test [options of pytest]
    python scripts/run.py lint

It needs nothing but Python. LIT_LLM_VENV names another place for the environment than .venv.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOME = Path(os.environ.get("LIT_LLM_VENV") or ROOT / ".venv").resolve()
PROGRAMS = HOME / ("Scripts" if os.name == "nt" else "bin")
TESTED_TORCH = "torch==2.13.0"

# For each task, what it installs and what it runs. Further arguments go to its last command.
TASKS = {
    "quickstart": (".", ["lit_llm fit --config configs/quickstart.yaml --ckpt_path last"]),
    "test": (".[dev]", ["pytest"]),
    "lint": (".[dev]", ["ruff check .", "ruff format --check .", "mypy"]),
}


def run_module(*arguments: str) -> None:
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", "")])  # DeepSpeed looks for ninja there
    status = subprocess.call([PROGRAMS / "python", "-m", *arguments], cwd=ROOT, env=os.environ | {"PATH": path})
    if status:
        sys.exit(status)


def install(requirement: str) -> None:
    digest = hashlib.sha256(requirement.encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()[:16]
    if (stamp := HOME / f"installed-{digest}").exists():
        return
    print(f"Installing into {HOME}, which takes a few minutes the first time.", flush=True)
    if not (HOME / "pyvenv.cfg").exists():
        venv.create(HOME, with_pip=True)
    for what in ([TESTED_TORCH], ["--editable", requirement]):
        run_module("pip", "install", "--quiet", "--disable-pip-version-check", *what)
    stamp.touch()


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (any Python may start this script)
        sys.exit("lit-llm needs Python 3.11 or later.")
    task, *extra = sys.argv[1:] or [""]
    if task not in TASKS:
        sys.exit(__doc__)
    requirement, (*earlier, last) = TASKS[task]
    install(requirement)
    for command in earlier:
        run_module(*command.split())
    run_module(*last.split(), *extra)
    if task == "quickstart":
        activate = PROGRAMS / "activate" if os.name == "nt" else f"source {os.path.relpath(PROGRAMS)}/activate"
        print(f"These commands are in the environment. To enter it:  {activate}")


if __name__ == "__main__":
    main()
