"""An adapter's folder, and its record of the earlier adapters that it contains."""

import json
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import xxhash

from lit_llm.errors import UserError, first_line, require

CONFIG = "adapter_config.json"
RECORD = "earlier_adapters.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_COPIES = "earlier"  # 0.1.0 did not combine adapters, and kept copies of those to merge first in here: 1, 2, ...


def check_adapter(folders: Sequence[str], index: int, setting: str = "adapters") -> None:
    """Require that `folders[index]` holds an adapter, and follows the adapters that it was trained on top of."""
    folder = folders[index]
    if _names_a_combined_copy(folder, folders[index + 1 :]):
        return
    read_config(folder, setting)
    needed = adapters_before(folder)
    if needed and list(map(digest, needed)) != list(map(digest, folders[:index])):
        listed = ", ".join(map(str, needed))
        advice = f"list them all: [{listed}, {folder}]" if setting == "adapters" else f"set adapters to [{listed}]"
        raise UserError(f"{setting}: {folder} was trained on top of other adapters; {advice}")


def read_config(folder: str, setting: str = "adapters") -> dict[str, Any]:
    hint = f"; did you mean {Path(folder) / 'adapter'}?" if (Path(folder) / "adapter").is_dir() else ""
    require(is_adapter(folder), f"{setting}: {folder} is not a folder with {CONFIG} and {_WEIGHTS[0]}{hint}")
    return _read_object(Path(folder) / CONFIG)


def is_adapter(folder: str | Path) -> bool:
    return (Path(folder) / CONFIG).is_file() and _weights_file(folder) is not None


def adapters_before(folder: str | Path) -> list[str]:
    """The copies in `folder` of the adapters that it was trained on top of and does not contain, in order."""
    return [str(copy) for copy in sorted((Path(folder) / _COPIES).glob("[0-9]*"), key=lambda path: int(path.name))]


def without_contained(folders: Sequence[str]) -> list[str]:
    """The adapters to apply so that each takes effect once: one that a later one contains is left out."""
    kept = []
    for index, folder in enumerate(folders):
        later = folders[index + 1 :]
        in_later = {one for other in later for one in _contained(other)}
        if not _names_a_combined_copy(folder, later) and not (in_later and digest(folder) in in_later):
            kept.append(folder)
    for first, second in combinations(kept, 2):
        is_twice = (_contained(first) or _contained(second)) and set(digests([first])) & set(digests([second]))
        require(not is_twice, f"adapters: {first} and {second} hold the same earlier stage, which would apply twice")
    return kept


def digests(folders: Sequence[str]) -> list[str]:
    """Of these adapters, and of all that they contain."""
    return [one for folder in folders for one in (*_contained(folder), digest(folder)) if one]


def write_record(contained: Sequence[str], folder: Path) -> None:
    if contained:
        (folder / RECORD).write_text(json.dumps({"contains": list(contained)}, indent=2) + "\n", encoding="utf-8")


def digest(folder: str | Path) -> str | None:
    file = _weights_file(folder)
    return xxhash.xxh3_128_hexdigest(file.read_bytes()) if file else None


def _contained(folder: str | Path) -> list[str]:
    file = Path(folder) / RECORD
    return _read_object(file).get("contains", []) if file.is_file() else []


def _names_a_combined_copy(folder: str, later: Sequence[str]) -> bool:
    """Whether a config for 0.1.0 names `earlier/N` of a later adapter, which now contains that stage instead."""
    path = Path(folder).resolve()
    is_copy = path.parent.name == _COPIES and path.name.isdecimal() and not path.exists()
    owner = path.parent.parent
    return is_copy and owner in [Path(one).resolve() for one in later] and int(path.name) <= len(_contained(owner))


def _weights_file(folder: str | Path) -> Path | None:
    return next(filter(Path.is_file, (Path(folder) / name for name in _WEIGHTS)), None)


def _read_object(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not JSON: {first_line(error)}") from error
    require(isinstance(content, dict), f"{file} does not hold a JSON object")
    return content
