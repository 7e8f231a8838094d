import pytest

from lit_llm import LoRA
from tests import tiny
from tests.export.runs import WIDE, train


def shared_run(factory, **module):
    folder = factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_LLM_CACHE", str(folder / "cache"))
        patch.setenv("PL_GLOBAL_SEED", "42")
        patch.chdir(folder)
        chats = tiny.write(folder / "chats.jsonl", tiny.chats(12))
        return train(tiny.saved(folder / "base", **WIDE), chats, data={"holdout": 2}, **module)


@pytest.fixture(scope="session")
def full(tmp_path_factory):
    return shared_run(tmp_path_factory)


@pytest.fixture(scope="session")
def lora(tmp_path_factory):
    return shared_run(tmp_path_factory, tuning=LoRA(dropout=0.3))
