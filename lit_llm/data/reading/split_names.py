"""Which split a name stands for."""

import re
from collections.abc import Collection

from lit_llm.errors import UserError
from lit_llm.terminal import listing

SPLITS = ("train", "validation", "test")
ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def splits_in(name: str) -> set[str]:
    """The splits that `name` begins or ends with, as `train-00001-of-00004` and `chats_dev` do."""
    words = [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word != "of"]
    return {ALIASES[word] for word in words[:1] + words[-1:] if word in ALIASES}


def find_split(source_name: str, wanted: str, available: Collection[str]) -> str:
    """The split that the user asks for, under that name or another for the same thing."""
    if wanted in available:
        return wanted
    alike = [name for name in available if canonical(name) == canonical(wanted)]
    if len(alike) != 1:
        raise UserError(f'{source_name}: has no split "{wanted}"; set `split` to one of: {listing(available)}')
    return alike[0]


def canonical(name: str) -> str:
    return ALIASES.get(name.lower(), name.lower())


def assign_splits(source_name: str, available: Collection[str]) -> dict[str, str]:
    """Maps our splits to a data set's own. Those that are left over are not in the result."""
    assigned = {}
    for split in SPLITS:
        exact = [name for name in available if canonical(name) == split]
        names = [split] if split in exact else exact or [name for name in available if splits_in(name) == {split}]
        if len(names) == 1:
            assigned[split] = names[0]
    if not assigned and len(available) == 1:
        return {"train": next(iter(available))}
    if "train" not in assigned and len(assigned) < len(available):
        raise UserError(f"{source_name}: no one split is for training; set `split` to one of: {listing(available)}")
    return assigned
