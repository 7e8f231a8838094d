"""Answers a few prompts at each validation."""

from collections.abc import Sequence
from functools import partial

import lightning as L

from lit_llm import terminal
from lit_llm.callbacks.module_view import view_of
from lit_llm.callbacks.text import log_text
from lit_llm.data.token_ids import opening_ids, plain_ids
from lit_llm.errors import first_line, require
from lit_llm.inference.generation import answer
from lit_llm.seeds import seeded
from lit_llm.strategies.backend import Backend
from lit_llm.strategies.names import backend_of


def require_no_pipeline(backend: Backend, setting: str = "validation.prompts") -> None:
    require(backend.pipeline_stages == 1, f"{setting} cannot be answered by a pipeline; remove them")


class SampleAnswers(L.Callback):
    """Shows greedy answers in the terminal and in TensorBoard. Training goes on as if nothing had been asked."""

    def __init__(self, prompts: Sequence[str], max_new_tokens: int = 128) -> None:
        self.prompts = prompts
        self.max_new_tokens = max_new_tokens

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        require_no_pipeline(backend_of(trainer.strategy))
        self._has_failed = False

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        backend = backend_of(trainer.strategy)
        if not (trainer.is_global_zero or backend.shards):  # a sharded model answers only with every rank's help
            return
        try:
            if not self._has_failed:
                self._answer(trainer, pl_module, backend)
        except Exception as error:  # generation runs much of a model's code that training does not
            if backend.shards:  # the other ranks may be waiting for this one
                raise
            self._has_failed = True
            terminal.warn(f"validation.prompts cannot be answered ({first_line(error)}); training and saving go on")

    def _answer(self, trainer: L.Trainer, pl_module: L.LightningModule, backend: Backend) -> None:
        policy = view_of(pl_module).policy
        tokenizer = policy.source.tokenizer
        data = view_of(pl_module).data
        template = data.prepared.template
        system = [] if data.system_prompt is None else [{"role": "system", "content": data.system_prompt}]
        stops = template.stop_token_ids if template else [tokenizer.eos_token_id]
        for number, prompt in enumerate(self.prompts, start=1):
            if template:
                ids = template.prompt_ids([*system, {"role": "user", "content": prompt}])
            else:
                ids = opening_ids(tokenizer) + plain_ids(tokenizer, prompt)
            with seeded(0, "samples", device=backend.device), backend.autocast():
                text, stopped = backend.call(partial(answer, policy.model, tokenizer, ids, self.max_new_tokens, stops))
            shown = f"> {prompt}\n{text}{'' if stopped else ' […]'}"
            log_text(trainer, f"samples/{number}", shown, trainer.global_step)
            if trainer.is_global_zero:
                terminal.out.print(terminal.visible(shown))
