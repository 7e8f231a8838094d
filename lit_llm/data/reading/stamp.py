"""What the file system tells of a table's files. While that stays the same, so does their content."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lit_llm.errors import UserError

_SECOND = 10**9
_FINE_TICK = _SECOND // 20  # above the tick of any kernel's clock
_COARSE_TICK = 2 * _SECOND  # for a file system that keeps whole seconds


@dataclass(frozen=True)
class Stamp:
    """The state of some files.

    Attributes:
        options: All but the files that decides the table's fingerprint.
        versions: Each file's path, inode, and times. Unlike the time of modification, that of change cannot be set.
        is_settled: The files' times are old enough that another write would give other ones.
    """

    options: str
    sizes: list[int]
    versions: list[tuple[str, int, int, int]]
    is_settled: bool = field(compare=False, repr=False)

    @classmethod
    def of(cls, paths: Sequence[Path], options: object) -> Self:
        now = time.time_ns()
        try:
            stats = {str(path): path.stat() for path in paths}
        except OSError as error:
            raise UserError(f"{error.filename}: cannot be read: {error.strerror}") from None
        times = [moment for stat in stats.values() for moment in (stat.st_mtime_ns, stat.st_ctime_ns)]
        return cls(
            options=ascii(options),
            sizes=[stat.st_size for stat in stats.values()],
            versions=[(path, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()],
            is_settled=all(abs(now - moment) > (_FINE_TICK if moment % _SECOND else _COARSE_TICK) for moment in times),
        )
