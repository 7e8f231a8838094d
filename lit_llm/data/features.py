"""Feature rows by id, such as each video's frames. They stay on disk until they are asked for."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from lit_llm.errors import RowError, UserError, first_line, require

_WIDTH_SAMPLE_SIZE = 25


class Features:
    """A `.pth` or safetensors file that maps ids to tensors, or a folder of `<id>.npy`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.name = str(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Features, (self.path,)  # a loader's workers map the files anew

    def __contains__(self, id_: str) -> bool:
        return id_ in self._readers

    def __getitem__(self, id_: str) -> Tensor:
        """[frames, width] in fp32."""
        frames = self._read(id_)
        if frames.shape[1] != self.width:
            raise RowError(f'the features of "{id_}" have the width {frames.shape[1]}, and the others {self.width}')
        if not frames.isfinite().all():
            raise RowError(f'the features of "{id_}" are not finite')
        return frames

    @property
    def ids(self) -> list[str]:
        return list(self._readers)

    @cached_property
    def width(self) -> int:
        widths: Counter[int] = Counter()
        for id_ in islice(self._readers, _WIDTH_SAMPLE_SIZE):
            with suppress(RowError):  # The row that needs these features reports the error.
                widths[self._read(id_).shape[1]] += 1
        require(widths, f"{self.name} holds no features: tensors of [frames, width], by id")
        return widths.most_common(1)[0][0]

    def fingerprint(self) -> str:
        """Changes with the files, without reading them."""
        stats = {os.fsencode(file): file.stat() for file in self._files()}
        facts = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
        return xxhash.xxh3_128_hexdigest(repr(facts).encode())

    def _files(self) -> list[Path]:
        return sorted(self.path.glob("*.npy")) if self.path.is_dir() else [self.path]

    def _read(self, id_: str) -> Tensor:
        try:
            frames = self._readers[id_]()
            frames = frames.detach().float() if isinstance(frames, Tensor) else torch.tensor(frames.astype(np.float32))
        except Exception as error:  # a damaged file fails in many ways
            raise RowError(f'the features of "{id_}" cannot be read as numbers: {first_line(error)}') from error
        if frames.ndim != 2 or not frames.numel():
            raise RowError(f'the features of "{id_}" have the shape {list(frames.shape)}, and not [frames, width]')
        return frames

    @cached_property
    def _readers(self) -> Mapping[str, Callable[[], Any]]:
        path = self.path
        require(path.exists(), f"there is no feature file or folder {self.name}")
        if path.is_dir() or path.suffix == ".npy":
            return {file.stem: partial(np.load, file, "r", allow_pickle=False) for file in self._files()}
        try:
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                return {id_: partial(file.get_tensor, id_) for id_ in file.keys()}  # noqa: SIM118
            # Files in the format from before torch 1.6 cannot be mapped.
            tensors = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
        except Exception as error:  # a damaged file fails in many ways
            raise UserError(f"{self.name} is damaged, or holds more than tensors; code is never run from it") from error
        by_id = tensors if isinstance(tensors, dict) else {path.stem: tensors}
        return {str(id_): lambda frames=frames: frames for id_, frames in by_id.items()}
