"""Loads the policy, places it on its device, and chooses its kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from lit_llm import terminal
from lit_llm.data.prepared import Prepared
from lit_llm.errors import UserError
from lit_llm.model.config import listed_ids
from lit_llm.model.forward import Forward
from lit_llm.model.loading import ModelSource
from lit_llm.model.moe import Routers
from lit_llm.model.self_check import choose_forward
from lit_llm.model.towers import put_back
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Build, Chat, Policy
from lit_llm.seeds import run_seed
from lit_llm.strategies.backend import Backend
from lit_llm.trainer_settings import DTYPES
from lit_llm.training.preflight import check_head, check_routers
from lit_llm.tuning import Full


@dataclass(frozen=True)
class PlacedPolicy:
    """A policy that is ready to compute on sequences of up to `longest` tokens."""

    policy: Policy
    forward: Forward
    settings: ModuleSettings
    backend: Backend
    longest: int

    @contextmanager
    def patched(self) -> Iterator[None]:
        """Context that enables tree attention, fused kernels and bf16 working weights, for forward and backward."""
        with self.forward.patched(), self.working_weights(self.policy.model):
            yield

    def working_weights(self, model: PreTrainedModel) -> AbstractContextManager:
        return self.backend.working_weights(model, with_frozen_linears=not self.settings.gradient_checkpointing)

    def load_frozen(self, name: str) -> Policy:
        """A second model, on the CPU."""
        source = self.settings.second_source(name)
        return Policy(source, Full(), self.policy.build.for_inference(), lazily=self.backend.shards, with_digest=True)

    @contextmanager
    def beside(self, frozen: Policy, role: str, saves_memory: bool) -> Iterator[Forward]:
        """Context with the forward of a second model that is needed only for a while."""
        with self.backend.holding_frozen(frozen, saves_memory):
            yield self.second_forward(frozen, frozen.model, f"{role} model")

    def second_forward(self, frozen: Policy, to_check: PreTrainedModel, role: str) -> Forward:
        """Where it can, it has the policy's kernels, so both round alike. `to_check` is the model, or an excerpt."""
        arguments = to_check, self.longest, self.backend.autocast, self.backend.device
        try:
            forward = choose_forward(*arguments, self.settings.attention, self.settings.kernels, with_dropout=False)
        except UserError:
            forward = choose_forward(*arguments, with_dropout=False)
        for line in forward.fallbacks:
            if line not in self.forward.fallbacks:
                terminal.note(f"For the {role}: {line}")
        return replace(forward, model=frozen.model, projector=frozen.projector)


def load_policy(settings: ModuleSettings, prepared: Prepared, backend: Backend) -> Policy:
    dtypes = DTYPES[backend.precision]
    chat_tokens = _untrained_chat_tokens(settings.source, prepared)
    build = Build(run_seed(), dtypes.weights, dtypes.frozen, chat_tokens, prepared.feature_width)
    return Policy(settings.source, settings.tuning, build, lazily=backend.shards, with_digest=settings.needs_digest)


def source_to_rebuild(policy: Policy, as_in_0_1: bool) -> ModelSource:
    """The source of a policy that is given up for one with a checkpoint's layout."""
    if as_in_0_1:
        terminal.note("The checkpoint is from lit-llm 0.1.0, so the run keeps the weights and LoRA targets that it had")
    if isinstance(policy.model, PeftModel) and not isinstance(policy.source.pretrained, str):
        policy.model.unload()  # a model that was passed in built cannot be loaded again
    policy.active.undo()
    put_back(policy.model)
    for name in policy.towers:
        policy.model.get_submodule(name).requires_grad_()
    return replace(policy.source, as_in_0_1=as_in_0_1)


def checked_forward(policy: Policy, settings: ModuleSettings, backend: Backend, longest: int) -> Forward:
    """The policy's forward, on the fastest kernels that the self-check finds exact."""

    @contextmanager
    def training_precision() -> Iterator[None]:
        with backend.autocast(), backend.working_weights(policy.model, not settings.gradient_checkpointing):
            yield

    with backend.model_to_check(policy) as model:
        forward = choose_forward(
            model,
            longest,
            precision=training_precision,
            device=backend.device,
            attention=settings.attention,
            kernels=settings.fused_kernels,
            with_dropout=settings.uses_dropout,
        )
    routers = Routers.of(policy.model)
    check_routers(settings, routers)
    check_head(settings, forward, policy.source.name)
    forward = backend.adapt(replace(forward, model=policy.model, routers=routers, projector=policy.projector))
    for line in forward.fallbacks:
        terminal.note(line)
    return forward


def allow_tf32(device: torch.device) -> None:
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    else:
        terminal.note(f"tf32 has no effect on a {device.type.upper()}")


def trained_chat(prepared: Prepared) -> Chat | None:
    template = prepared.template
    if template is None:
        return None
    is_as_shipped = template.text == prepared.encoder.template.tokenizer.chat_template
    return Chat(None if is_as_shipped else template.text, list(template.stop_token_ids))


def _untrained_chat_tokens(source: ModelSource, prepared: Prepared) -> tuple[int, ...]:
    """The template's special tokens, unless the model knows them: as it does if it stops where its template does."""
    template = prepared.template
    if template is None:
        return ()
    config = source.config.get_text_config()
    stops = {*listed_ids(getattr(config, "eos_token_id", None)), *listed_ids(source.generation_config.eos_token_id)}
    if template.is_own and stops.intersection(template.stop_token_ids[:1]):
        return ()
    return tuple(sorted(set(template.special_token_ids) - stops - {getattr(config, "bos_token_id", None)}))
