"""Logs text beside the curves."""

import textwrap

import lightning as L
from lightning.pytorch.loggers import TensorBoardLogger

from lit_llm.tracking.base import RunLogger


def log_text(trainer: L.Trainer, tag: str, text: str, step: int) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else []:
        if isinstance(logger, TensorBoardLogger):
            # TensorBoard reads Markdown, in which an indented block is shown just as it is written.
            block = textwrap.indent("\n".join(text.splitlines()), "    ", lambda _: True)
            logger.experiment.add_text(tag, block, step)
        elif isinstance(logger, RunLogger):
            logger.log_text(tag, text, step)
