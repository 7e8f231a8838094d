"""Every random choice of a run derives from one seed, and from nothing that happened before it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash

from lit_llm.errors import require

DEFAULT_SEED = 42


def run_seed() -> int:
    """The seed given to Lightning's `seed_everything`, if it was called."""
    return int(os.environ.get("PL_GLOBAL_SEED", DEFAULT_SEED))


def check_seed(seed: int) -> None:
    require(0 <= seed < 2**32, f"seed_everything is a whole number from 0 to {2**32 - 1}, not {seed}")


def derive(seed: int, *purpose: str | int) -> int:
    """An independent seed for one purpose, such as `("shuffle", epoch)`."""
    return xxhash.xxh32_intdigest(":".join(map(str, (seed, *purpose))).encode())


def permutation(size: int, seed: int, *purpose: str | int) -> np.ndarray:
    order = np.arange(size)
    shuffle(order, seed, *purpose)
    return order


def shuffle(values: np.ndarray, seed: int, *purpose: str | int) -> None:
    """Put `values` in the order of `permutation`, in place."""
    # NumPy keeps the stream of RandomState the same in every release, which it does not promise for Generator.
    np.random.RandomState(derive(seed, *purpose)).shuffle(values)


@contextmanager
def seeded(seed: int, *purpose: str | int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch on the host and on `device` for a while, then put back the state that it had."""
    accelerator = device if device is not None and device.type != "cpu" else None
    devices, kind = ([accelerator], accelerator.type) if accelerator else ([], "cuda")
    with torch.random.fork_rng(devices, device_type=kind):
        torch.default_generator.manual_seed(derive(seed, *purpose))
        if accelerator:
            torch.get_device_module(accelerator).manual_seed(derive(seed, *purpose))
        yield
