import json
import os
from unittest import mock

import pytest
import torch

from tests import routing, tiny
from tests.running import command

# On a CPU bitsandbytes compiles a kernel for each shape, which takes far longer than tiny models do to run.
os.environ["TORCH_COMPILE_DISABLE"] = "1"
torch.compiler.set_stance("force_eager")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_folder_and_environment(tmp_path, monkeypatch):
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    os.environ.update(LIT_LLM_CACHE=str(tmp_path / "cache"), PL_GLOBAL_SEED="42", GLOO_SOCKET_IFNAME="lo")
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """Tiny models spend more time handing work to threads than doing it."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def rows():
    """Ten chats, also in chats.jsonl: in steps of four, the last step is a short one."""
    chats = tiny.chats(10)
    tiny.write("chats.jsonl", chats)
    return chats


@pytest.fixture
def pairs():
    """Ten pairs, also in pairs.jsonl."""
    rows = tiny.pairs(10)
    tiny.write("pairs.jsonl", rows)
    return rows


@pytest.fixture
def feedback():
    """Ten labelled rows, also in feedback.jsonl."""
    rows = tiny.feedback(10)
    tiny.write("feedback.jsonl", rows)
    return rows


@pytest.fixture
def check(capsys):
    def run(arguments):
        capsys.readouterr()
        code = command(f"check {arguments} --json")
        found = json.loads(capsys.readouterr().out)
        assert code == (not found["ok"]) == bool(found["problems"])
        return found

    return run


@pytest.fixture(scope="session")
def routed(tmp_path_factory, llama):
    """The folder of a run that has learned `routing.TICKETS`."""
    folder = tmp_path_factory.mktemp("routed")
    with mock.patch.dict(os.environ, LIT_LLM_CACHE=str(folder / "cache")):
        assert command(f"{routing.write_config(folder, llama)} --trainer.default_root_dir {folder / 'run'}") == 0
    return folder / "run"
