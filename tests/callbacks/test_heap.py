import platform
from contextlib import suppress

import psutil
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lit_llm import SFTData, SFTModule
from tests.running import fit

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


def keeps_a_freed_block():
    """Of a size that no hole in the heap has."""
    before = psutil.Process().memory_info().vms
    bytes(2**30)
    return psutil.Process().memory_info().vms - before > 2**28


@pytest.mark.parametrize(("way", "is_kept"), [("ends", True), ("fails", True), ("is tuned", False)])
def test_freed_memory_is_kept_only_during_training_and_unless_the_user_tunes_the_heap(
    way, is_kept, llama, rows, monkeypatch
):
    if way == "is tuned":
        monkeypatch.setenv("MALLOC_MMAP_MAX_", "9")
    seen = []

    def look(*_):
        seen.append(keeps_a_freed_block())
        if way == "fails":
            raise ZeroDivisionError

    with suppress(ZeroDivisionError):
        fit(SFTModule(llama), SFTData("chats.jsonl"), callbacks=[LambdaCallback(on_train_batch_end=look)])

    assert seen == [is_kept] and not keeps_a_freed_block()
