"""Private names of torch's TensorBoard writer."""

from typing import Any

from torch.utils.tensorboard import FileWriter, SummaryWriter


class RedirectedWriter(SummaryWriter):
    """Hands its events to `events`. Its own writer opens a file at once, and a failed write kills that one's thread."""

    def __init__(self, events: Any) -> None:
        self._redirected = FileWriter.__new__(FileWriter)
        self._redirected.event_writer = events
        super().__init__(events.get_logdir())

    def _get_file_writer(self) -> FileWriter:
        self.all_writers = {self.log_dir: self._redirected}  # type: ignore[assignment]
        return self._redirected
