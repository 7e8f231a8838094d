"""What the modules of all objectives share: their settings, the model, the optimizer, checkpoints and the export."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning as L
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm import checkpoint as checkpoints
from lit_llm import terminal
from lit_llm.batch import Batch, Step
from lit_llm.callbacks.history import History
from lit_llm.callbacks.text import log_text
from lit_llm.callbacks.throughput import Throughput
from lit_llm.checkpoint_files import CheckpointFiles
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import UserError, require
from lit_llm.export.exporting import export_adapter, export_model, publish
from lit_llm.export.options import ExportOptions
from lit_llm.footprint import Census, Footprint
from lit_llm.launch import Launch, total_steps
from lit_llm.model.layers import excerpt, streamed
from lit_llm.model.loading import Origin
from lit_llm.model.projector import ProjectorOptions
from lit_llm.model.route import Route
from lit_llm.model.routers import Routers
from lit_llm.model.scoring import Scores
from lit_llm.model.self_check import choose_route
from lit_llm.objectives import preflight, resuming
from lit_llm.objectives.stepping import SteppingModule
from lit_llm.objectives.sums import Sums
from lit_llm.optim import OptimizerOptions, ScheduleOptions
from lit_llm.options import as_options
from lit_llm.policy import Policy
from lit_llm.seeds import run_seed
from lit_llm.strategies.engine import Engine
from lit_llm.tuning import Full, Tuning
from lit_llm.tuning.active import ActiveSet


class PostTrainingModule(SteppingModule):
    """A causal language model with a tuning. An objective adds `measure`, and these class attributes."""

    objective: ClassVar[str]
    data_class: ClassVar[type[PostTrainingData]]
    default_lr: ClassVar[float]  # with all weights training

    def __init__(
        self,
        pretrained: str | Path | PreTrainedModel,
        *,
        tuning: Tuning | None = None,
        optimizer: OptimizerOptions | None = None,
        schedule: ScheduleOptions | None = None,
        gradient_checkpointing: bool = False,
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
            gradient_checkpointing: Keep less in memory, and compute each layer again in the backward pass.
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
        self.origin = Origin(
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
        is_alone = (self.origin.projector or {}).get("alone")
        require(not is_alone or type(self.tuning) is Full, "projector.alone trains nothing else, so it takes no tuning")
        self.optimizer_options = as_options(OptimizerOptions, optimizer, "optimizer")
        self.optimizer_options.check()
        self.schedule = as_options(ScheduleOptions, schedule, "schedule")
        lr = self.optimizer_options.lr
        self.lr = self.default_lr * self.tuning.lr_factor if lr is None else lr
        require(self.schedule.min_lr <= self.lr, f"schedule.min_lr is above the peak rate of {self.lr:g}")
        self.gradient_checkpointing, self.tf32 = gradient_checkpointing, tf32
        require((router_aux_loss or 0) >= 0, f"router_aux_loss cannot be negative, and is {router_aux_loss}")
        self.router_aux_loss = router_aux_loss
        self.history = History()
        self._policy: Policy | None = None
        self._checked_for: tuple[Any, ...] | None = None

    def score(self, batch: Batch, summed: bool = False) -> Scores:
        """The log-probs of the batch's targets, or with `summed` their sum, which is cheaper to train on."""
        return self.route.score(self.model, batch, summed)

    def side_losses(self) -> Sums:
        if not (self.route.routers and self.balancing_weight):
            return Sums()
        imbalance = self.route.routers.imbalance
        return Sums(over_examples={"loss": self.balancing_weight * imbalance, "router_loss": imbalance})

    def export(self, folder: str | Path, *, overwrite: bool = False, **options: Any) -> None:
        """Write the model for plain transformers, with adapters merged. `options` are a config's `export` group."""
        if policy := self.whole_policy():
            settings = as_options(ExportOptions, options, "export")
            export_model(policy, folder, settings, self.history.state_dict(), overwrite)
            publish(Path(folder), settings)

    def export_adapter(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the LoRA adapter alone, for peft."""
        if policy := self.whole_policy():
            export_adapter(policy, folder, None, self.history.state_dict(), overwrite)

    def whole_policy(self) -> Policy | None:
        """On the first rank, the policy in one piece. Where it is sharded, every rank must call this, or export."""
        policy = self.policy if self._trainer is None else self.engine.whole(self.policy)
        return policy and policy.unpacked()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **changes: Any) -> Self:  # type: ignore[override]
        """The module as it was saved, on the host. `changes` are arguments, such as where its model has moved to."""
        checkpoint = checkpoints.read(checkpoint_path)
        saved = checkpoints.entry(checkpoint)
        moved = {field.name: changes.pop(field.name) for field in fields(Origin) if field.name in changes}
        settings = saved["settings"] | (saved["objective"] if saved["module"] == cls.__name__ else {})
        # A checkpoint must not be able to name code to run.
        is_code = "." in settings.get("loss", "") and "loss" not in changes
        require(not is_code, f"the checkpoint was trained with the loss {settings.get('loss')}; pass it as `loss`")
        policy, settings = Policy.from_description(saved["policy"], **moved), settings | changes
        module = cls(policy.origin.pretrained, tuning=policy.tuning, **settings)
        module._adopt(policy)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        module.history.load_state_dict(dict(History.saved_in(checkpoint)))
        return module.eval()

    # What the data needs to know.

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.origin.tokenizer

    @property
    def max_positions(self) -> int | None:
        return preflight.max_positions(self.origin.config)

    @property
    def takes_trees(self) -> bool:
        return self.route.takes_trees

    @property
    def balancing_weight(self) -> float:
        config = self.origin.config.get_text_config()
        own = getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0
        return own if self.router_aux_loss is None else self.router_aux_loss

    @property
    def is_sharded(self) -> bool:
        return self._trainer is not None and self.engine.shards

    @property
    def fitting_tokens(self) -> int:
        device = self.trainer.strategy.root_device
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf
        return self.footprint().fitting_tokens(memory)

    def accept(self, data: PostTrainingData) -> None:
        wanted, given = self.data_class.__name__, type(data).__name__
        require(isinstance(data, self.data_class), f"{type(self).__name__} needs {wanted} as its data, not {given}")

    # What can be known without weights.

    @property
    def origins(self) -> list[Origin]:
        """Every model that the run may load."""
        return [self.origin]

    @cached_property
    def outline(self) -> tuple[Census, ActiveSet]:
        model = self.tuning.apply(self.origin.skeleton(), [])
        active = self.tuning.active_set(model, run_seed())
        return Census.of(model, active), active

    def footprint(self, launch: Launch | None = None, engine: Engine | None = None) -> Footprint:
        """The run's memory, under the Trainer that is attached or under one that is only described."""
        launch, census = launch or Launch.of(self.trainer), self._policy.census if self._policy else self.outline[0]
        settings = self.tuning, self.optimizer_options, self.gradient_checkpointing
        return Footprint(self.origin.config, census, *settings, launch, (engine or self.engine).division(launch))

    # The model.

    @property
    def data(self) -> PostTrainingData:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, PostTrainingData):
            raise UserError(f"{type(self).__name__} needs `datamodule={self.data_class.__name__}(...)`")
        return data

    @property
    def policy(self) -> Policy:
        if self._policy is None:
            raise UserError("the module has no model yet: fit or validate it, or use `load_from_checkpoint`")
        return self._policy

    @property
    def is_fitting(self) -> bool:
        return self._trainer is not None and self.trainer.state.fn == "fit"

    @property
    def needs_digest(self) -> bool:
        """Whether the objective must be able to tell the weights at step 0 from any others."""
        return False

    def setup(self, stage: str) -> None:
        preflight.check_launch(Launch.of(self.trainer), self.engine, self)
        preflight.check_fit(self.origin, self.data.prepared)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = CheckpointFiles()
        # What is made in inference mode, such as a gathered weight, could never be trained afterwards.
        self.trainer.validate_loop.inference_mode = self.trainer.test_loop.inference_mode = False

    def configure_model(self) -> None:
        prepared, device = self.data.prepared, self.trainer.strategy.root_device
        if self._policy is None:
            build = preflight.plan_build(self.origin, prepared, self.trainer)
            with torch.device("cpu"):  # Lightning would have it built on the device, whole
                policy = Policy(self.origin, self.tuning, build, lazily=self.is_sharded, with_digest=self.needs_digest)
            self._adopt(policy)
        is_fed = self.policy.build.feature_width == prepared.feature_width
        require(is_fed, "the module was built for data with other features, or with none")
        if self.is_fitting:
            self.policy.chat = preflight.trained_chat(prepared) or self.policy.chat
            self.train()
        if not self.is_sharded:
            self.policy.place(device)
        self.engine.follow(self)

        conditions = (device, self.trainer.precision, prepared.largest("longest"))
        if self._checked_for != conditions and (self._checked_for is None or not self.is_sharded):
            with torch.device("cpu"):
                route = self._checked_route(device, conditions[-1])
            route = replace(route, routers=Routers.of(self.model), projector=self.policy.projector)
            require(route.routers or not self.balancing_weight, f"router_aux_loss: {self.origin.name} shows no routers")
            self.route = self.engine.adapt(route)
            self._checked_for = conditions
            if self.route.reason:
                terminal.note(f"{self.origin.name} takes the plain path, one sequence at a time: {self.route.reason}")
        if self.tf32 and device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        elif self.tf32:
            terminal.note(f"tf32 has no effect on a {device.type.upper()}")

    def _checked_route(self, device: torch.device, longest: int) -> Route:
        precision = self.trainer.precision_plugin.forward_context
        if not self.is_sharded:
            return choose_route(self.model, longest, precision, device)
        # Whether the fast path is exact depends on the kinds of layers, so one of each will do, and one at a time.
        with streamed(model := excerpt(self.model), device, self.policy.settle):
            return choose_route(model, longest, precision, device)

    def _adopt(self, policy: Policy) -> None:
        self._policy, self.origin, self.model = policy, policy.origin, policy.model
        if self.gradient_checkpointing:
            require(self.model.supports_gradient_checkpointing, f"{self.origin.name} has no gradient checkpointing")
            self.model.activation_checkpointing_enable({"use_reentrant": False})
            self.model.disable_input_require_grads()  # only the re-entrant kind needs that extra backward work

    def engaged(self) -> AbstractContextManager:
        return self.route.engaged(self.model)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As ever, except that fp32 buffers stay fp32: `bf16-true` would round rotary frequencies, and so positions."""
        exact = [(owner, *named) for owner in self.modules() for named in owner.named_buffers(recurse=False)]
        super().to(*args, **kwargs)
        for owner, name, buffer in exact:
            if buffer.dtype == torch.float32:
                setattr(owner, name, buffer.to(getattr(owner, name).device))
        return self

    def configure_callbacks(self) -> Sequence[L.Callback]:
        has_one = any(isinstance(callback, Throughput) for callback in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [self.history] if has_one else [self.history, Throughput()]

    # The optimizer.

    @property
    def total_steps(self) -> float:
        return total_steps(self.trainer.max_steps, self.trainer.max_epochs, self.data.plan.steps_per_epoch)

    def rate(self, step: int) -> float:
        return self.schedule.rate(self.lr, step, self.total_steps)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        preflight.check_schedule(self.schedule, self.total_steps)
        preflight.warn_of_rounding(Launch.of(self.trainer))
        if caution := self.policy.active.caution(self.total_steps):
            terminal.warn(caution)
        # A fused optimizer unscales fp16 gradients inside its step, which is too late to clip them.
        return self.optimizer_options.build(self.engine.to_optimize(self.policy), self.lr, fused=not self.scales_loss)

    def on_train_batch_start(self, step: Step, index: int) -> None:
        super().on_train_batch_start(step, index)
        active = self.policy.active
        if changed := active.turn_to(self.global_step, self.trainer.optimizers[0]):
            self.engine.follow(self)
        if (changed or self.policy.is_untouched) and (description := active.description()):
            log_text(self.trainer, "rotation/active", description, self.global_step + 1)
        self._metrics |= active.metrics()
        self.policy.is_untouched = False

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if routers := self.route.routers:
            load = self.trainer.strategy.reduce(routers.load, reduce_op="sum")
            load = load / load.mean(1, keepdim=True)
            self._metrics |= {"experts/most_load": load.amax(1).mean(), "experts/least_load": load.amin(1).mean()}
            routers.load = torch.zeros_like(load)

    # Checkpoints.

    @property
    def objective_settings(self) -> dict[str, Any]:
        """The arguments that an objective's module adds to these, as plain data."""
        return {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resuming.complete(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resuming.accept(checkpoint, self)
        if self._trainer is not None:
            self.engine.follow(self)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As ever, except that `state` may lack the frozen weights, as our checkpoints do."""
        if self.is_sharded:
            return self.engine.load_weights(self.policy, resuming.weights_in(dict(state)))
        own = self.state_dict()
        frozen = {f"model.{name}": own[f"model.{name}"] for name in self.policy.unsaved}
        return super().load_state_dict(frozen | dict(state), strict, assign)


def _plain(options: Any) -> dict[str, Any]:
    return {name: _named(value) for name, value in asdict(options).items()}


def _named(value: Any) -> Any:
    """A path as text, with `~` spelled out. Anything else stays as it is."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111
