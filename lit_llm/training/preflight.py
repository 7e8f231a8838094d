"""Matches a model with its data and Trainer before any weight is loaded."""

import math

from torch.optim import Optimizer

from lit_llm import terminal
from lit_llm.data.prepared import Prepared
from lit_llm.errors import UserError, require
from lit_llm.extras import require_package
from lit_llm.model.config import max_positions
from lit_llm.model.forward import Forward
from lit_llm.model.loading import ModelSource
from lit_llm.model.moe import Routers
from lit_llm.model.self_check import FLASH_NEEDS
from lit_llm.module_settings import ModuleSettings
from lit_llm.optim import ScheduleOptions
from lit_llm.policy import Policy
from lit_llm.strategies.backend import Backend
from lit_llm.strategies.support import obstacle
from lit_llm.trainer_settings import DTYPES, LoopSettings, TrainerSettings
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.frozen import FrozenSettings


def check_strategy(settings: ModuleSettings, trainer_settings: TrainerSettings, backend: Backend) -> None:
    """See that the strategy, the device and the precision support the module's settings."""
    clip = trainer_settings.clip
    require(clip >= 0, f"trainer.gradient_clip_val must be above 0, or 0 for no clipping, not {clip}")
    for source in (settings.source, *(frozen.source for frozen in settings.frozen_models)):
        source.require_trainable()
    precision = trainer_settings.precision
    require(precision in DTYPES, f"precision {precision} is not supported; use {', '.join(DTYPES)}")
    needs_logits = settings.logit_loss is not None
    reason = obstacle(backend, settings.tuning, settings.optimizer.name, precision, settings.compile, needs_logits)
    require(reason is None, reason or "")
    has_flash = trainer_settings.device == "cuda" and precision != "32-true"
    require(has_flash or settings.attention != "flash", f"attention: flash is not supported: {FLASH_NEEDS}")
    if settings.kernels == "liger":
        require(trainer_settings.device == "cuda", "kernels: liger needs a CUDA device")
        require_package("liger_kernel", "kernels: liger")
    backend.check(settings, trainer_settings)


def check_routers(settings: ModuleSettings, routers: Routers | None) -> None:
    require(routers or not settings.router_loss_weight, f"router_aux_loss: {settings.source.name} shows no routers")


def check_head(settings: ModuleSettings, forward: Forward, name: str) -> None:
    problem = f"{settings.objective} makes logits a chunk at a time, and those of {name} are not a plain projection"
    require(forward.logit_map or not settings.logit_loss, f"{problem} of its hidden states; take another model")


def warn_of_rounding(precision: str) -> None:
    if precision == "bf16-true":
        terminal.warn("bf16-true rounds small updates away; bf16-mixed keeps the trained weights in fp32")


def check_length(loop: LoopSettings, steps_per_epoch: int) -> None:
    """See that the run is as long as its minimum."""
    total = loop.total_steps(steps_per_epoch)
    limit = "max_steps" if total == loop.max_steps else "max_epochs"
    ends = f"the run ends after {terminal.counted(int(total), 'step')}" if math.isfinite(total) else ""
    require(loop.min_steps <= total, f"trainer.min_steps is {loop.min_steps}, but {ends}; raise trainer.{limit}")
    # One epoch is what Lightning itself assumes beside `min_steps`, and what many configs carry without meaning it.
    is_met = loop.min_epochs <= 1 or loop.min_epochs * steps_per_epoch <= total
    require(is_met, f"trainer.min_epochs is {loop.min_epochs}, but {ends}; raise trainer.{limit}")


def check_own_optimizer(optimizers: list[Optimizer], policy: Policy, backend: Backend) -> None:
    """See that the optimizer from a subclass's `configure_optimizers` can train this policy."""
    require(len(optimizers) == 1, f"configure_optimizers must give one optimizer, not {len(optimizers)}")
    require(not backend.shards, backend.own_optimizer_problem())
    if policy.tuning.changes_active_set:
        held = {weight for group in optimizers[0].param_groups for weight in group["params"]}
        lacking = [name for name, weight in policy.active.trainable.items() if weight not in held]
        problem = f"the optimizer lacks {terminal.listing(lacking, 1)}, which would train in a later turn"
        require(not lacking, f"{problem}; give it all of the module's parameters")


def check_schedule(schedule: ScheduleOptions, active_set: ActiveSet, total: float) -> None:
    require(
        math.isfinite(total) or not schedule.needs_total,
        "the schedule needs to know the run's length: set trainer.max_steps or max_epochs, or a constant schedule",
    )
    if schedule.warmup(total) > total:
        steps = terminal.counted(int(total), "step")
        terminal.warn(f"the run ends after {steps}, before its warm-up of {schedule.warmup(total)} does")
    if caution := active_set.caution(total):
        terminal.warn(caution)


def check_data(settings: ModuleSettings, prepared: Prepared) -> None:
    """See that the models can take the data's tokens and lengths."""
    source = settings.source
    config = source.config.get_text_config()
    largest = prepared.largest("largest_id")
    if not source.resize_embeddings and largest >= config.vocab_size:
        token = source.tokenizer.convert_ids_to_tokens(largest)
        raise UserError(
            f"the data has the token {token}, which the model has no row for, and resize_embeddings is false"
        )
    _check_projector(source, prepared)
    for check in settings.data_checks:
        check(prepared)
    _check_positions(
        source, prepared, remedy="lower data.max_length, or scale its rotary positions with config_overrides"
    )
    if settings.reference is not None:
        reference = settings.second_source(settings.reference)
        problem = f"the reference {reference.name} has another vocabulary than {source.name}"
        require(_reads_same_ids(reference, source, largest), problem)
    for frozen in settings.frozen_models:
        _check_vocabulary(frozen, source, largest)
        _check_positions(frozen.source, prepared, remedy="lower data.max_length")
        _check_frozen_inputs(frozen, prepared)


def _check_positions(source: ModelSource, prepared: Prepared, remedy: str) -> None:
    longest = prepared.largest("longest")
    limit = max_positions(source.config)
    if limit and longest > limit:
        problem = f"the longest sequence has {longest:,} tokens, and {source.name} was made for {limit:,}"
        require(getattr(source.config.get_text_config(), "rope_parameters", None), f"{problem}; lower data.max_length")
        terminal.warn(f"{problem}; {remedy}")


def _check_vocabulary(frozen: FrozenSettings, policy: ModelSource, largest: int) -> None:
    """Each of its tokens must be the policy's too, with the same id, since it may predict any of them."""
    problem = f"the {frozen.role} {frozen.source.name} has another vocabulary than {policy.name}"
    remedy = f"take a {frozen.role} with the same tokenizer"
    theirs = {number: token for token, number in frozen.source.tokenizer.get_vocab().items()}
    ours = {number: token for token, number in policy.tokenizer.get_vocab().items()}
    differing = min((number for number, token in theirs.items() if ours.get(number) != token), default=None)
    if differing in ours:
        found = f"its tokenizer has {theirs[differing]!r} at id {differing:,}, and not {ours[differing]!r}"
        raise UserError(f"{problem}: {found}; {remedy}")
    if differing is not None:
        found = f"its tokenizer has further tokens, such as {theirs[differing]!r}"
        raise UserError(f"{problem}: {found}; {remedy}, or set model.tokenizer to {frozen.source.name}")
    is_known = largest in theirs and largest < frozen.source.config.get_text_config().vocab_size
    require(is_known, f"{problem}: it lacks {ours.get(largest)!r}, which the data has; {remedy}")


def _check_frozen_inputs(frozen: FrozenSettings, prepared: Prepared) -> None:
    source = frozen.source
    if prepared.feature_width is not None:
        problem = f"the {frozen.role} {source.name} has no projector for the data's features"
        require(source.projector_file, f"{problem}; take the export of a run that was trained on them")
        _check_projector(source, prepared)
    template = prepared.template
    its_own = source.tokenizer.chat_template
    if template and its_own and its_own != (template.tokenizer.chat_template if template.is_own else template.text):
        terminal.note(
            f"The {frozen.role} was made for another chat template than the run's ({template.name}), in which it will "
            f"read the rows. To train in the {frozen.role}'s, set model.tokenizer to {source.name}, and no "
            "data.chat_template"
        )


def _reads_same_ids(second: ModelSource, first: ModelSource, largest: int) -> bool:
    ids = list(range(largest + 1))
    if largest >= second.config.get_text_config().vocab_size:
        return False
    return second.tokenizer.convert_ids_to_tokens(ids) == first.tokenizer.convert_ids_to_tokens(ids)


def _check_projector(source: ModelSource, prepared: Prepared) -> None:
    if prepared.feature_width is None:
        require(source.projector is None, "model.projector is set, but the data has no features: set data.features")
    elif (projector := source.saved_projector()) and projector.in_features != prepared.feature_width:
        takes = f"the projector in {source.projector_file} takes {projector.in_features}"
        raise UserError(f"{prepared.first_features()} have the width {prepared.feature_width}, and {takes}")
