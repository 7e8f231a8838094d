"""The settings of every module, and what follows from them before any weight is loaded."""

import os
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm.callbacks.history import History
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import require
from lit_llm.model.config import max_positions
from lit_llm.model.loading import ModelSource
from lit_llm.model.projector import ProjectorOptions
from lit_llm.model.self_check import Attention
from lit_llm.optim import OptimizerOptions, ScheduleOptions
from lit_llm.options import as_options
from lit_llm.seeds import run_seed
from lit_llm.training.step_runner import SteppingModule
from lit_llm.tuning import Full, Tuning
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.parameter_counts import ParameterCounts, count_parameters


class ConfiguredModule(SteppingModule):
    objective: ClassVar[str]
    data_class: ClassVar[type[PostTrainingData]]
    default_lr: ClassVar[float]  # with all weights training
    uses_dropout: ClassVar[bool] = True
    sums_log_probs: ClassVar[bool] = False  # whether `measure` scores with `summed`, which the forecast must know

    def __init__(
        self,
        pretrained: str | Path | PreTrainedModel,
        *,
        tuning: Tuning | None = None,
        optimizer: OptimizerOptions | None = None,
        schedule: ScheduleOptions | None = None,
        gradient_checkpointing: bool | int = False,
        attention: Attention = "auto",
        kernels: Literal["auto", "liger", "plain"] = "auto",
        compile: bool = False,
        tf32: bool = False,
        router_aux_loss: float | None = None,
        config_overrides: dict[str, Any] | None = None,
        random_init: bool = False,
        adapters: str | list[str] | None = None,
        projector: ProjectorOptions | None = None,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        special_tokens: dict[str, str] | None = None,
        added_tokens: list[str] | None = None,
        resize_embeddings: bool = True,
        revision: str | None = None,
        cache_dir: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """Name the model and how it trains. Its weights are loaded when a Trainer first needs them.

        Args:
            pretrained: A hub name, a folder, or a model that is built already.
            tuning: Which weights move: `Full` (the default), `LoRA` or `Rotation`.
            optimizer: The optimizer and its learning rate.
            schedule: How that rate changes over the run.
            gradient_checkpointing: Keep less in memory, and compute each layer again in the backward pass. With a
                number N, only every Nth layer.
            attention: The kernel: `flash`, `sdpa`, or `plain` for the model's own on one sequence at a time. By default
                the fastest that is exact. One that is named and cannot serve is refused.
            kernels: For Llama's kind of norm, gated MLP and RoPE. By default Liger's on CUDA, and our own in fp32 on a
                CPU. `liger` insists on Liger's, and `plain` keeps the model's own code.
            compile: Instead, fuse the norms and MLPs with `torch.compile`, which takes a while at the start.
            tf32: Let a CUDA device round the inputs of fp32 matrix products, which is faster.
            router_aux_loss: For a mixture of experts, the weight of the loss that evens out their load. By default
                the config's `router_aux_loss_coef` if it has `output_router_logits`, and otherwise 0.
            config_overrides: Changes to the model's config, such as its rotary scaling.
            random_init: Take only the config and tokenizer from `pretrained`, and start from random weights.
            adapters: Folders of LoRA adapters to merge into the model first, in order.
            projector: For data with features, the map from those to the model's embeddings.
            tokenizer: A tokenizer other than the model's own: a hub name, a folder, or one that is built already.
            special_tokens: Tokens to take a role, as in `{pad_token: <pad>}`. They are added if they are new.
            added_tokens: Further tokens to add to the vocabulary.
            resize_embeddings: Give the model rows for tokens that it lacks. If false, data that has one is refused.
            revision: The hub model's branch, tag or commit.
            cache_dir: Where hub models are downloaded to.
            trust_remote_code: Allow a model or tokenizer to run code that comes with it.
        """
        super().__init__()
        self.source = ModelSource(
            pretrained=_named(pretrained),
            tokenizer_source=_named(tokenizer),
            revision=revision,
            cache_dir=_named(cache_dir),
            trust_remote_code=trust_remote_code,
            config_overrides=config_overrides or {},
            random_init=random_init,
            adapters=[_named(one) for one in ([adapters] if isinstance(adapters, str | Path) else adapters or [])],
            special_tokens=special_tokens or {},
            added_tokens=added_tokens or [],
            resize_embeddings=resize_embeddings,
            projector=None if projector is None else _plain(as_options(ProjectorOptions, projector, "projector")),
        )
        self.tuning = Tuning.from_description(tuning) if isinstance(tuning, dict) else tuning or Full()
        is_alone = (self.source.projector or {}).get("alone")
        require(not is_alone or type(self.tuning) is Full, "projector.alone trains nothing else, so it takes no tuning")
        self.optimizer_options = as_options(OptimizerOptions, optimizer, "optimizer")
        self.optimizer_options.check()
        self.schedule = as_options(ScheduleOptions, schedule, "schedule")
        lr = self.optimizer_options.lr
        self.lr = round(self.default_lr * self.tuning.lr_factor, 12) if lr is None else lr
        require(self.schedule.min_lr <= self.lr, f"schedule.min_lr is above the peak rate of {self.lr:g}")
        require(gradient_checkpointing >= 0, "gradient_checkpointing is true, false, or N for every Nth layer")
        require(attention in get_args(Attention), f"attention is one of {', '.join(get_args(Attention))}")
        require(kernels in ("auto", "liger", "plain"), "kernels is one of auto, liger, plain")
        require(not (compile and kernels == "liger"), "set compile or kernels: liger, not both")
        self.gradient_checkpointing, self.tf32 = gradient_checkpointing, tf32
        self.attention, self.kernels, self.compiles = attention, kernels, compile
        require((router_aux_loss or 0) >= 0, f"router_aux_loss cannot be negative, and is {router_aux_loss}")
        self.router_aux_loss = router_aux_loss
        self.history = History()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.source.tokenizer

    @property
    def max_positions(self) -> int | None:
        return max_positions(self.source.config)

    @property
    def balancing_weight(self) -> float:
        config = self.source.config.get_text_config()
        own = getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0
        return own if self.router_aux_loss is None else self.router_aux_loss

    @property
    def model_sources(self) -> list[ModelSource]:
        """Every model that the run may load."""
        return [self.source]

    @cached_property
    def outline(self) -> tuple[ParameterCounts, ActiveSet]:
        return count_parameters(self.source.meta_model(), self.tuning, run_seed())

    @property
    def needs_digest(self) -> bool:
        """Whether the objective must be able to tell the weights at step 0 from any others."""
        return False

    @property
    def needs_reference_pass(self) -> bool:
        """Whether each example is scored once more, with no backward pass."""
        return False

    @property
    def objective_settings(self) -> dict[str, Any]:
        """The arguments that an objective's module adds to these, as plain data."""
        return {}

    def accept(self, data: PostTrainingData) -> None:
        wanted, given = self.data_class.__name__, type(data).__name__
        problem = f"{type(self).__name__} needs {wanted} as its data, not {given}"
        require(isinstance(data, self.data_class), f"{problem}; on the command line, pass --data {wanted}")


def _plain(options: Any) -> dict[str, Any]:
    return {name: _named(value) for name, value in asdict(options).items()}


def _named(value: Any) -> Any:
    """A path as text, with `~` spelled out. Anything else stays as it is."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111
