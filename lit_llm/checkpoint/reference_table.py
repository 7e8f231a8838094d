"""The reference's log-probs by example, in memory, in a checkpoint and in the cache."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from lit_llm import terminal
from lit_llm.errors import first_line
from lit_llm.storage import atomically, cache_home

# An example is known by the digest of its tokens, so an entry holds whichever file or split the example turns up in.
Table = dict[int, tuple[float, float]]


@dataclass
class ReferenceState:
    """The log-probs that a run knows so far.

    Attributes:
        name: The reference model's name, or None for the policy at step 0.
        digest: The digest of the weights that gave the log-probs.
        precision: The precision in which they were computed.
    """

    name: str | None
    digest: str | None = None
    precision: str | None = None
    table: Table = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["name"], stored["digest"], stored["precision"], from_tensors(stored["table"]))

    def to_stored(self) -> dict[str, Any]:
        return {"name": self.name, "digest": self.digest, "precision": self.precision, "table": to_tensors(self.table)}


def to_tensors(table: Table) -> dict[str, Tensor]:
    digests = np.fromiter(table, np.uint64, len(table)).view(np.int64)
    return {"digests": torch.from_numpy(digests), "log_probs": torch.tensor(list(table.values()))}


def from_tensors(saved: dict[str, Tensor]) -> Table:
    digests = saved["digests"].cpu().numpy().view(np.uint64).tolist()
    return dict(zip(digests, map(tuple, saved["log_probs"].tolist()), strict=True))


def cache_file(facts: Any) -> Path:
    """Where the log-probs go that depend on these `facts`."""
    key = xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True, default=str).encode())
    return cache_home() / "reference" / f"{key}.pt"


def read_cache(file: Path) -> Table:
    try:
        return from_tensors(torch.load(file, weights_only=True)) if file.exists() else {}
    except Exception:  # a damaged archive fails in many ways
        terminal.note("The reference's cached log-probs were damaged, and are computed again")
        return {}


def add_to_cache(file: Path, table: Table) -> bool:
    """Gives whether that worked. The run needs no cache, since its checkpoints hold the table too."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")), atomically(file) as partial:
            torch.save(to_tensors(table | read_cache(file)), partial)
    except (OSError, RuntimeError) as error:  # torch's writer raises the second on a full disk
        terminal.warn(f"the reference's log-probs cannot be cached in {file.parent}: {first_line(error)}")
        return False
    return True
