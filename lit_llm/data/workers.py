"""Maps a function over a stream on all cores, with only a few items in memory at a time."""

import gc
import multiprocessing
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain, islice
from signal import SIG_IGN, SIGINT, signal
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_LEAST_ITEMS = 4  # fewer do not repay starting the workers
_work: Callable[[Any], Any]  # in a worker process, what it was forked to do


def map_in_order(work: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    first = list(islice(items, _LEAST_ITEMS))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if len(first) < _LEAST_ITEMS or cores == 1:
        yield from map(work, chain(first, items))
        return

    # A spawned worker would import torch and the user's script again, so without fork, threads are used.
    pool: Executor
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start_worker, (work, os.getpid()))
        work = _call_work
    else:
        pool = ThreadPoolExecutor(cores)
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    gc.freeze()  # or collections would walk, and so copy, all objects that the parent made
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each core has a worker already
    signal(SIGINT, SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A worker that outlived a killed parent would wait for ever, and hold the parent's file locks."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _call_work(item: Any) -> Any:
    return _work(item)
