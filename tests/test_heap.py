import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

HELD = """
import psutil
from lit_llm import heap

def held():
    bytearray(b"x") * 100_000_000
    return psutil.Process().memory_info().rss - start > 50_000_000

start = psutil.Process().memory_info().rss
heap.keep_freed_memory()
during = held()
heap.return_freed_memory()
print(during, held())
"""


@pytest.mark.parametrize(("variables", "expected"), [({}, "True False"), ({"MALLOC_MMAP_MAX_": "9"}, "False False")])
def test_freed_memory_is_kept_until_it_is_returned_unless_the_user_tunes_the_heap(variables, expected):
    done = subprocess.run([sys.executable, "-c", HELD], env=os.environ | variables, capture_output=True, text=True)

    assert done.stdout.strip() == expected, done.stderr
