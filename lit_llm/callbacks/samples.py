"""Answers a few prompts at each validation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import lightning as L

from lit_llm import terminal
from lit_llm.callbacks.text import log_text
from lit_llm.data.token_ids import opening_ids, plain_ids
from lit_llm.errors import require
from lit_llm.inference.generation import answer
from lit_llm.seeds import seeded


class SampleAnswers(L.Callback):
    """Shows greedy answers in the terminal and in TensorBoard. Training goes on as if nothing had been asked."""

    def __init__(self, prompts: Sequence[str], max_new_tokens: int = 128) -> None:
        self.prompts, self.max_new_tokens = prompts, max_new_tokens

    def setup(self, trainer: L.Trainer, module: Any, stage: str) -> None:
        require(module.backend.pipeline_stages == 1, "validation.prompts cannot be answered by a pipeline; remove them")

    def on_validation_end(self, trainer: L.Trainer, module: Any) -> None:
        if not (trainer.is_global_zero or module.is_sharded):  # a sharded model answers only with every rank's help
            return
        template = module.data.prepared.template
        for number, prompt in enumerate(self.prompts, start=1):
            if template:
                ids, stops = template.prompt_ids([{"role": "user", "content": prompt}]), template.stop_token_ids
            else:
                ids = opening_ids(module.tokenizer) + plain_ids(module.tokenizer, prompt)
                stops = [module.tokenizer.eos_token_id]
            ask = partial(answer, module.model, module.tokenizer, ids, self.max_new_tokens, stops)
            with seeded(0, "samples", device=module.device), trainer.precision_plugin.forward_context():
                text, stopped = module.backend.call(ask)
            shown = f"> {prompt}\n{text}{'' if stopped else ' […]'}"
            log_text(trainer, f"samples/{number}", shown, trainer.global_step)
            if trainer.is_global_zero:
                terminal.out.print(terminal.visible(shown))
