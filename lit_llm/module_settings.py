"""The settings of a LightningModule, and what follows from them before any weight is loaded."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

from lit_llm.data.module import PostTrainingData
from lit_llm.data.prepared import Prepared
from lit_llm.errors import UserError, require
from lit_llm.model.config import max_positions
from lit_llm.model.loading import ModelSource
from lit_llm.model.logits import ChunkLoss
from lit_llm.model.self_check import Attention, Kernels
from lit_llm.optim import OptimizerOptions, ScheduleOptions
from lit_llm.seeds import run_seed
from lit_llm.tuning import Full, Tuning
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.frozen import FrozenSettings
from lit_llm.tuning.parameter_counts import ParameterCounts, count_parameters


@dataclass
class ModuleSettings:
    """What the other parts get in place of the module. `PostTrainingModule` explains the fields that are its arguments.

    Attributes:
        default_lr: The objective's learning rate, with all weights training.
        frozen_models: The second models that stay loaded during training.
        logit_loss: The loss, if it takes the logits of the policy and the frozen models, and not only log-probs.
        has_reference: Whether each example is scored once more, before training, by a reference model.
        reference: The name of that model. With None, the reference is the policy at step 0.
        extra_forwards: How often each step goes forward without gradients too, which the dry run must know.
        data_checks: The objective's own refusals and warnings, for the start of a run and for `check`.
    """

    source: ModelSource
    given_tuning: Tuning
    optimizer: OptimizerOptions
    schedule: ScheduleOptions
    default_lr: float
    gradient_checkpointing: bool | int
    attention: Attention
    kernels: Literal["auto", "liger", "plain"]
    compile: bool
    tf32: bool
    router_aux_loss: float | None
    module_name: str
    objective: str
    data_class: type[PostTrainingData]
    uses_dropout: bool
    sums_log_probs: bool
    frozen_models: list[FrozenSettings] = field(default_factory=list)
    logit_loss: ChunkLoss | None = None
    has_reference: bool = False
    reference: str | None = None
    extra_forwards: int = 0
    data_checks: list[Callable[[Prepared], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if (self.source.projector or {}).get("alone"):
            require(type(self.given_tuning) is Full, "projector.alone trains nothing else, so it takes no tuning")
        self.optimizer.check()
        if self.schedule.min_lr:
            require(self.schedule.min_lr <= self.lr, f"schedule.min_lr is above the peak rate of {self.lr:g}")
        require(self.gradient_checkpointing >= 0, "gradient_checkpointing is true, false, or N for every Nth layer")
        require(self.attention in get_args(Attention), f"attention is one of {', '.join(get_args(Attention))}")
        require(self.kernels in ("auto", "liger", "plain"), "kernels is one of auto, liger, plain")
        require(not (self.compile and self.kernels == "liger"), "set compile or kernels: liger, not both")
        require((self.router_aux_loss or 0) >= 0, f"router_aux_loss cannot be negative, and is {self.router_aux_loss}")

    @cached_property
    def tuning(self) -> Tuning:
        with suppress(UserError):  # a model that cannot be found is reported where it is checked
            return self.given_tuning.for_source(self.source)
        return self.given_tuning

    @cached_property
    def lr(self) -> float:
        """The peak learning rate, with the default filled in."""
        if self.optimizer.lr is not None:
            return self.optimizer.lr
        return self._default_lr_with(self.given_tuning)

    @property
    def max_positions(self) -> int | None:
        return max_positions(self.source.config)

    @property
    def fused_kernels(self) -> Kernels:
        return "compiled" if self.compile else self.kernels

    @property
    def router_loss_weight(self) -> float:
        if self.router_aux_loss is not None:
            return self.router_aux_loss
        config = self.source.config.get_text_config()
        return getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0

    @property
    def needs_digest(self) -> bool:
        """Whether the policy's weights at step 0 must be told from any others, because they are the reference."""
        return self.has_reference and self.reference is None

    @property
    def second_sources(self) -> list[ModelSource]:
        """The models that the run loads beside the policy."""
        sources = [frozen.source for frozen in self.frozen_models]
        return sources if self.reference is None else [*sources, self.second_source(self.reference)]

    def source_named(self, name: str) -> ModelSource:
        """Another model, which is found as the policy's is."""
        return ModelSource(name, cache_dir=self.source.cache_dir, trust_remote_code=self.source.trust_remote_code)

    def second_source(self, name: str) -> ModelSource:
        source = self.source_named(name)
        if source.projector_file is not None:
            return source
        # A model with no projector of its own sees the features as the policy did at step 0.
        return replace(source, projector={"path": self.source.projector_file})

    @property
    def counts(self) -> ParameterCounts:
        return self._on_meta_device[0]

    @property
    def active_set(self) -> ActiveSet:
        """The active set of the tuned model on the meta device."""
        return self._on_meta_device[1]

    @cached_property
    def _on_meta_device(self) -> tuple[ParameterCounts, ActiveSet]:
        return count_parameters(self.source.meta_model(), self.tuning, run_seed())

    def resume_tuning(self, saved: dict[str, Any]) -> bool:
        """Take the defaults that the `saved` tuning of a checkpoint began with. Returns whether they are other ones."""
        tuning = self.given_tuning.resuming(saved)
        if tuning is self.given_tuning:
            return False
        if self.optimizer.lr is None and self.lr == self._default_lr_with(self.given_tuning):
            self.lr = self._default_lr_with(tuning)
        self.given_tuning = tuning
        for cached in ("tuning", "_on_meta_device"):
            vars(self).pop(cached, None)
        return True

    def _default_lr_with(self, tuning: Tuning) -> float:
        factor = tuning.lr_factor
        with suppress(UserError):  # as in `tuning`
            factor = tuning.lr_factor_for(self.source)
        return round(self.default_lr * factor, 12)

    def require_data_class(self, data: object) -> None:
        wanted = self.data_class.__name__
        problem = f"{self.module_name} needs {wanted} as its data, not {type(data).__name__}"
        remedy = f"on the command line, pass --data {wanted}, or with --model a module for {type(data).__name__}"
        require(isinstance(data, self.data_class), f"{problem}; {remedy}")
