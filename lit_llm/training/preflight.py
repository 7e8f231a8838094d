"""Matches a model with its data and Trainer before any weight is loaded."""

import math
from typing import Any

import lightning as L

from lit_llm import terminal
from lit_llm.data.prepared import Prepared
from lit_llm.errors import UserError, require
from lit_llm.extras import require_package
from lit_llm.model.config import listed_ids, max_positions
from lit_llm.model.loading import ModelSource
from lit_llm.model.self_check import FLASH_NEEDS
from lit_llm.optim import ScheduleOptions
from lit_llm.policy import Build, Chat
from lit_llm.seeds import run_seed
from lit_llm.strategies.backend import Backend
from lit_llm.strategies.support import obstacle
from lit_llm.trainer_settings import DTYPES, TrainerSettings


def check_launch(trainer_settings: TrainerSettings, backend: Backend, module: Any) -> None:
    require(
        trainer_settings.precision in DTYPES,
        f"precision {trainer_settings.precision} is not supported; use {', '.join(DTYPES)}",
    )
    reason = obstacle(
        backend.name, module.tuning, module.optimizer_options.name, trainer_settings.precision, module.compiles
    )
    require(reason is None, reason or "")
    has_flash = trainer_settings.device == "cuda" and trainer_settings.precision != "32-true"
    require(has_flash or module.attention != "flash", f"attention: flash is not supported: {FLASH_NEEDS}")
    if module.kernels == "liger":
        require(trainer_settings.device == "cuda", "kernels: liger needs a CUDA device")
        require_package("liger_kernel", "kernels: liger")
    backend.check(module, trainer_settings)


def warn_of_rounding(trainer_settings: TrainerSettings) -> None:
    if trainer_settings.precision == "bf16-true":
        terminal.warn("bf16-true rounds small updates away; bf16-mixed keeps the trained weights in fp32")


def check_schedule(schedule: ScheduleOptions, total: float) -> None:
    require(
        math.isfinite(total) or not schedule.needs_total,
        "the schedule needs to know the run's length: set trainer.max_steps or max_epochs, or a constant schedule",
    )
    if schedule.warmup(total) > total:
        steps = terminal.counted(int(total), "step")
        terminal.warn(f"the run ends after {steps}, before its warm-up of {schedule.warmup(total)} does")


def check_fit(source: ModelSource, prepared: Prepared) -> None:
    """See that the model can take the data's tokens and lengths."""
    config = source.config.get_text_config()
    if not source.resize_embeddings and (largest := prepared.largest("largest_id")) >= config.vocab_size:
        token = source.tokenizer.convert_ids_to_tokens(largest)
        raise UserError(
            f"the data has the token {token}, which the model has no row for, and resize_embeddings is false"
        )
    _check_projector(source, prepared)
    longest, limit = prepared.largest("longest"), max_positions(config)
    if limit and longest > limit:
        problem = f"the longest sequence has {longest:,} tokens, and {source.name} was made for {limit:,}"
        require(getattr(config, "rope_parameters", None), f"{problem}; lower data.max_length")
        terminal.warn(f"{problem}; lower data.max_length, or scale its rotary positions with config_overrides")


def _check_projector(source: ModelSource, prepared: Prepared) -> None:
    if prepared.feature_width is None:
        require(source.projector is None, "model.projector is set, but the data has no features: set data.features")
    elif (projector := source.saved_projector()) and projector.in_features != prepared.feature_width:
        takes = f"the projector in {source.projector_file} takes {projector.in_features}"
        raise UserError(f"{prepared.first_features()} have the width {prepared.feature_width}, and {takes}")


def plan_build(source: ModelSource, prepared: Prepared, trainer: L.Trainer) -> Build:
    weights, frozen, _ = DTYPES[trainer.precision]
    return Build(run_seed(), weights, frozen, _untrained_chat_tokens(source, prepared), prepared.feature_width)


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
