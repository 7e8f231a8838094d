"""Says why a run ends before its last step."""

import math
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Timer

from lit_llm import terminal
from lit_llm.callbacks.module_view import view_of
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.run_folder import RunFolder
from lit_llm.terminal import counted


class EarlyEnd(L.Callback):
    """Also gives each start the whole of `max_time`, where Lightning would count the time of earlier starts."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        Checkpoint(checkpoint).forget_elapsed_time()

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        total = view_of(pl_module).total_steps
        step = trainer.global_step
        if step >= total:
            if step < trainer.max_steps:
                reason = f"trainer.max_epochs is {trainer.max_epochs}"
                terminal.warn(f"the run ends at step {step:,}, before max_steps {trainer.max_steps:,}, since {reason}")
            return
        place = f"step {step:,} of {total:,}" if math.isfinite(total) else f"step {step:,}"
        stopping = trainer.early_stopping_callback
        if stopping and stopping.wait_count >= stopping.patience:
            waited = counted(stopping.wait_count, "validation")
            terminal.note(f"Stopped early, after {place}: {stopping.monitor} has not improved for {waited}")
            return
        reason = "trainer.max_time ran out" if _is_out_of_time(trainer) else "a callback asked for it"
        terminal.warn(f"the run stopped after {place}, because {reason}. {self.folder.how_to_resume()}")


def _is_out_of_time(trainer: L.Trainer) -> bool:
    left = [one.time_remaining() for one in trainer.callbacks if isinstance(one, Timer)]  # type: ignore[attr-defined]
    return any(seconds is not None and seconds <= 0 for seconds in left)
