"""Starts real processes in a moment, by forking a server that has imported everything once."""

import multiprocessing
import os
import resource
import shlex
import socket
import sys
import time
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def _serve(work, environment, folder, log):
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS="1")
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    with Path(log).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import torch

    from lit_llm.cli.main import main

    torch.set_num_threads(1)
    try:
        code = main(shlex.split(work)) if isinstance(work, str) else work() or 0
    except Exception:
        traceback.print_exc()
        code = 70
    sys.stdout.flush()
    os._exit(code)


def start(work, log="process.log", **variables):
    """A process that runs a command line, or calls a function."""
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[1]), DS_ACCELERATOR="cpu"):
        forkserver.ensure_running()
    process = _CONTEXT.Process(target=_serve, args=(work, os.environ | variables, Path.cwd(), log))
    process.start()
    return process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_ranks(count, work):
    """The same on each of `count` ranks, as torchrun would have it."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TORCHELASTIC_RUN_ID": "test"}
    group |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GROUP_RANK": "0"}
    work = f"{work} --trainer.devices {count}" if isinstance(work, str) else work
    return [start(work, f"rank-{rank}.log", RANK=str(rank), LOCAL_RANK=str(rank), **group) for rank in range(count)]


def finish(processes, seconds=120):
    """Their exit codes. One that is still running by then is killed."""
    for process in processes:
        process.join(seconds)
        if process.is_alive():
            process.kill()
            process.join()
            seconds = 0
    return [process.exitcode for process in processes]


def output(count):
    return "".join(Path(f"rank-{rank}.log").read_text() for rank in range(count))


def on_ranks(count, work):
    """Run to a good end, and give all that was printed."""
    codes = finish(start_ranks(count, work))
    assert codes == [0] * count, output(count)
    return output(count)


def with_small_files(line):
    """Runs a command whose writes fail beyond 100 kB, as on a full disk."""
    from lit_llm.cli.main import main

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return main(shlex.split(line))


def wait_for(condition, processes, seconds=120):
    """Poll until `condition()` holds. Says whether it did before a process ended."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        if not all(process.is_alive() for process in processes):
            return False
        time.sleep(0.002)
    return True
