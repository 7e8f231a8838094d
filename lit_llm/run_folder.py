"""The folder of a run."""

import datetime
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from lit_llm import terminal
from lit_llm.errors import UserError, require


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path

    @property
    def last(self) -> Path:
        return self.path / "last.ckpt"

    @property
    def best(self) -> Path:
        return self.path / "best.ckpt"

    @property
    def earlier_best(self) -> Path:
        """The best by a measure that the run no longer uses."""
        return self.path / "earlier-best.ckpt"

    def at_step(self, step: int) -> Path:
        return self.path / f"step-{step:06}.ckpt"

    def by_step(self) -> dict[int, Path]:
        """The numbered checkpoints, oldest first."""
        numbered = {path.stem.removeprefix("step-"): path for path in self.path.glob("step-*.ckpt")}
        return dict(sorted((int(number), path) for number, path in numbered.items() if number.isdecimal()))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, within: Path = Path()) -> Self:
        """A name under `runs/` that is not taken. The folder is made when there is something to put in it."""
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        paths = (Path(within, "runs", stamp + (f"-{number}" if number > 1 else "")) for number in count(1))
        return cls(next(path for path in paths if not path.exists()))

    @classmethod
    def around(cls, checkpoint: Path) -> Self:
        """The folder whose `checkpoints/` would hold `checkpoint`."""
        return cls(checkpoint.parent.parent if len(checkpoint.parts) > 1 else Path(".."))

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def last(self) -> Path:
        return CheckpointFolder(self.checkpoints).last

    @property
    def best(self) -> Path:
        return CheckpointFolder(self.checkpoints).best

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def stop_request(self) -> Path:
        return self.path / ".stop"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def base_extras(self) -> Path:
        return self.path / "base_extras"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def evaluation(self) -> Path:
        return self.path / "evaluation"

    @property
    def system_prompt(self) -> Path:
        """A copy of the file that `data.system_prompt` names."""
        return self.path / "system_prompt.txt"

    @property
    def dropped_rows(self) -> Path:
        return self.path / "dropped_rows.jsonl"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out, for as long as this process lives. A folder that stays empty is removed again."""
        if not terminal.is_first_rank():
            yield
            return
        require(self.path.is_dir() or not self.path.exists(), f"trainer.default_root_dir: {self.path} is a file")
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock = FileLock(self.lock)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"{self.path} is in use by another run, which is still going") from None
        try:
            yield
        finally:
            self._release(lock)
            with suppress(OSError):
                for path in made:
                    path.rmdir()

    def require_unclaimed(self) -> None:
        if self.lock.exists() or self.path.is_file():
            with self.claimed():
                pass

    def _release(self, lock: FileLock) -> None:
        """The file goes first, so that no other run locks a file that is about to go. Windows cannot do that."""
        try:
            self.lock.unlink(missing_ok=True)
        except PermissionError:
            lock.release()
            with suppress(PermissionError):  # another run has it by now
                self.lock.unlink(missing_ok=True)
        else:
            lock.release()

    def requeue_checkpoints(self) -> list[Path]:
        """Those that Lightning wrote for 0.1.0 on SLURM's requeue signal."""
        return list(self.path.glob("hpc_ckpt_*.ckpt"))

    def how_to_resume(self) -> str:
        if not self.last.exists():
            return "Checkpoints are off, so there is none to resume from."
        return f"To resume:\n  lit-llm fit --trainer.default_root_dir {shlex.quote(str(self.path))} --ckpt_path last"

    def contents(self) -> list[Path]:
        """What a run has left here, or would overwrite."""
        return [path for path in (self.config, self.checkpoints, self.model, self.adapter) if path.exists()]
