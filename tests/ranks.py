"""Starts real processes in a moment, by forking a server that has imported everything once."""

import multiprocessing
import os
import shlex
import socket
import sys
import traceback
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"lit_llm.cli.{name}" for name in ("run", "evaluate", "export")),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen3_moe", "gpt2")),
        *("bitsandbytes", "deepspeed", "torch.utils.tensorboard", "torch.distributed.pipelining"),
    ]
)


def _serve(work, environment, folder, log):
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS="1")
    os.chdir(folder)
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
