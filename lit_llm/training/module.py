"""What the modules of all objectives share: the model, the optimizer, checkpoints and the export."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import lightning as L
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from transformers import PreTrainedModel

from lit_llm import terminal
from lit_llm.batch import Batch, Step
from lit_llm.callbacks.heap import KeptHeap
from lit_llm.callbacks.history import History
from lit_llm.callbacks.text import log_text
from lit_llm.callbacks.throughput import Throughput
from lit_llm.checkpoint import format as checkpoints
from lit_llm.checkpoint import resume as resuming
from lit_llm.checkpoint.io import CheckpointFiles
from lit_llm.data.module import PostTrainingData
from lit_llm.data.prepared import Prepared
from lit_llm.errors import UserError, require
from lit_llm.export.exporting import export_adapter, export_model
from lit_llm.export.hub import publish
from lit_llm.export.options import ExportOptions
from lit_llm.forecast.gpus import nominal_memory
from lit_llm.forecast.memory import MemoryEstimate, rough_line
from lit_llm.forecast.tracing import Tracer
from lit_llm.model.forward import Forward
from lit_llm.model.layers import checkpoint_layers, excerpt, streamed
from lit_llm.model.loading import ModelSource
from lit_llm.model.moe import Routers
from lit_llm.model.scoring import Scores
from lit_llm.model.self_check import Kernels, choose_forward
from lit_llm.model.working_weights import working_weights
from lit_llm.module_settings import ConfiguredModule
from lit_llm.options import as_options
from lit_llm.policy import Build, Policy
from lit_llm.strategies.backend import Backend
from lit_llm.trainer_settings import TrainerSettings, total_steps
from lit_llm.training import preflight
from lit_llm.training.loss_normalization import Sums


class PostTrainingModule(ConfiguredModule):
    """A causal language model with a tuning. An objective adds `measure`, and three class attributes."""

    _policy: Policy | None = None
    _checked_for: tuple[Any, ...] | None = None
    sized_tokens: int | None = None  # `fitting_tokens`, once it is known

    def score(self, batch: Batch, summed: bool = False) -> Scores:
        """The log-probs of the batch's targets, or with `summed` their sum, which is cheaper to train on."""
        return self.policy_forward.score(batch, summed)

    def side_losses(self) -> Sums:
        if not (self.policy_forward.routers and self.balancing_weight):
            return Sums()
        imbalance = self.policy_forward.routers.imbalance
        return Sums(over_examples={"loss": self.balancing_weight * imbalance, "router_loss": imbalance})

    def export(self, folder: str | Path, *, overwrite: bool = False, **options: Any) -> None:
        """Write the model for plain transformers, with adapters merged. `options` are a config's `export` group."""
        if policy := self.whole_policy():
            settings = as_options(ExportOptions, options, "export")
            export_model(policy, folder, settings, self.history.state, overwrite, self._export_device)
            publish(Path(folder), settings)

    def export_adapter(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the LoRA adapter alone, for peft."""
        if policy := self.whole_policy():
            export_adapter(policy, folder, None, self.history.state, overwrite, self._export_device)

    @property
    def _export_device(self) -> torch.device | None:
        """Where an export is checked, although a stock Trainer moves the model to the CPU when its fit ends."""
        return None if self._trainer is None else self.trainer.strategy.root_device

    def whole_policy(self) -> Policy | None:
        """On the first rank, the policy in one piece. Where it is sharded, every rank must call this, or export."""
        policy = self.policy if self._trainer is None else self.backend.whole(self.policy)
        return policy and policy.unpacked()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **changes: Any) -> Self:  # type: ignore[override]
        """The module as it was saved, on the host. `changes` are arguments, such as where its model has moved to."""
        checkpoint = checkpoints.read(checkpoint_path)
        saved = checkpoints.entry(checkpoint)
        moved = {field.name: changes.pop(field.name) for field in fields(ModelSource) if field.name in changes}
        settings = saved["settings"] | (saved["objective"] if saved["module"] == cls.__name__ else {})
        # A checkpoint must not be able to name code to run.
        for kind, name in (("loss", settings.get("loss", "")), ("optimizer", settings["optimizer"]["name"])):
            is_code = "." in name and kind not in changes
            require(not is_code, f"the checkpoint was trained with the {kind} {name}; pass it as `{kind}`")
        policy, settings = Policy.from_description(saved["policy"], **moved), settings | changes
        module = cls(policy.source.pretrained, tuning=policy.tuning, **settings)
        module._adopt(policy)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        module.history.state = History.saved_in(checkpoint)
        return module.eval()

    # What the data needs to know.

    @property
    def supports_trees(self) -> bool:
        return self.policy_forward.supports_trees

    @property
    def is_sharded(self) -> bool:
        return self._trainer is not None and self.backend.shards

    @property
    def fitting_tokens(self) -> int:
        return self.sized_tokens or self._tokens_that_fit_here()

    def _tokens_that_fit_here(self) -> int:
        device = self.trainer.strategy.root_device
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf
        memory_estimate = self.memory_estimate(longest=self.data.prepared.largest("longest"))
        if device.type == "cuda":
            terminal.note("Tracing a step to size the micro-batches; set data.micro_batch_tokens to skip this")
        with torch.device("cpu"):
            tokens = memory_estimate.fitting_tokens(nominal_memory(memory))
        if memory_estimate.why_rough:
            terminal.note(rough_line(memory_estimate.why_rough))
        return tokens

    def _size_micro_batches(self) -> None:
        """Every rank must split a step alike, also where one has less memory or has fallen back to slower kernels."""
        here = torch.tensor(self._tokens_that_fit_here(), device=self.trainer.strategy.root_device)
        self.sized_tokens = int(self.trainer.strategy.reduce(here, reduce_op="min"))

    @property
    def stretch(self) -> int:
        return self.memory_estimate().stretch

    def memory_estimate(
        self, trainer_settings: TrainerSettings | None = None, backend: Backend | None = None, longest: int = 1024
    ) -> MemoryEstimate:
        """The run's memory, under the Trainer that is attached or under one that is only described.

        Args:
            longest: The length of the longest sequence.
        """
        checked_forward = self.policy_forward if trainer_settings is None and self._checked_for else None
        trainer_settings = trainer_settings or TrainerSettings.of(self.trainer)
        backend = backend or self.backend
        degrees = backend.degrees(trainer_settings)
        tracer = Tracer(
            self.source,
            self.tuning,
            trainer_settings,
            checkpointing=int(self.gradient_checkpointing),
            longest=longest,
            attention=self.attention,
            kernels=self._kernels,
            with_dropout=self.uses_dropout,
            sums_log_probs=self.sums_log_probs,
            is_sharded=backend.shards,
            tensor_ranks=degrees.tensor,
            checked_forward=checked_forward,
        )
        counts = self._policy.counts if self._policy else self.outline[0]
        return MemoryEstimate(tracer, counts, self.optimizer_options, degrees)

    @property
    def _kernels(self) -> Kernels:
        return "compiled" if self.compiles else self.kernels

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

    def setup(self, stage: str) -> None:
        self.sized_tokens = None
        preflight.check_launch(TrainerSettings.of(self.trainer), self.backend, self)
        preflight.check_fit(self.source, self.data.prepared)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = CheckpointFiles()
        # What is made in inference mode, such as a gathered weight, could never be trained afterwards.
        self.trainer.validate_loop.inference_mode = self.trainer.test_loop.inference_mode = False

    def configure_model(self) -> None:
        prepared, device = self.data.prepared, self.trainer.strategy.root_device
        self._build(prepared)
        if not self.is_sharded:
            self.policy.place(device)
        self.backend.follow(self)

        conditions = (device, self.trainer.precision, prepared.largest("longest"))
        if self._checked_for != conditions and (self._checked_for is None or not self.is_sharded):
            with torch.device("cpu"):
                forward = self._checked_route(device, conditions[-1])
            forward = replace(
                forward, model=self.model, routers=Routers.of(self.model), projector=self.policy.projector
            )
            require(
                forward.routers or not self.balancing_weight, f"router_aux_loss: {self.source.name} shows no routers"
            )
            self.policy_forward = self.backend.adapt(forward)
            self._checked_for = conditions
            for line in self.policy_forward.fallbacks:
                terminal.note(line)
        if self.tf32 and device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        elif self.tf32:
            terminal.note(f"tf32 has no effect on a {device.type.upper()}")
        if not self.data.micro_batch_tokens:
            self._size_micro_batches()

    def _build(self, prepared: Prepared) -> None:
        if self._policy is None:
            build = preflight.plan_build(self.source, prepared, self.trainer)
            with torch.device("cpu"):  # Lightning would have it built on the device, whole
                policy = Policy(self.source, self.tuning, build, lazily=self.is_sharded, with_digest=self.needs_digest)
            self._adopt(policy)
        is_fed = self.policy.build.feature_width == prepared.feature_width
        require(is_fed, "the module was built for data with other features, or with none")
        if self.is_fitting:
            self.policy.chat = preflight.trained_chat(prepared) or self.policy.chat
            self.train()

    def _checked_route(self, device: torch.device, longest: int) -> Forward:
        settings = longest, self._training_precision, device, self.attention, self._kernels
        if not self.is_sharded:
            return choose_forward(self.model, *settings, with_dropout=self.uses_dropout)
        # Whether the fast path is exact depends on the kinds of layers, so one of each will do, and one at a time.
        with streamed(model := excerpt(self.model), device, self.policy.settle):
            return choose_forward(model, *settings, with_dropout=self.uses_dropout)

    def _adopt(self, policy: Policy) -> None:
        self._policy, self.source, self.model = policy, policy.source, policy.model
        checkpoint_layers(self.model, self.gradient_checkpointing, self.source.name)

    @contextmanager
    def patched(self) -> Iterator[None]:
        with self.policy_forward.patched(), self.working_weights(self.model):
            yield

    def working_weights(self, model: PreTrainedModel) -> AbstractContextManager:
        """Under bf16-mixed, the context in which `model` computes in bf16. A strategy that shards casts by itself."""
        if self._trainer is None or self.trainer.precision != "bf16-mixed" or self.is_sharded:
            return nullcontext()
        return working_weights(model, with_frozen_linears=not self.gradient_checkpointing)

    @contextmanager
    def _training_precision(self) -> Iterator[None]:
        with self.trainer.precision_plugin.forward_context(), self.working_weights(self.model):
            yield

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As ever, except that fp32 buffers stay fp32: `bf16-true` would round rotary frequencies, and so positions."""
        exact = [(owner, *named) for owner in self.modules() for named in owner.named_buffers(recurse=False)]
        super().to(*args, **kwargs)
        for owner, name, buffer in exact:
            if buffer.dtype == torch.float32:
                setattr(owner, name, buffer.to(getattr(owner, name).device))
        return self

    def configure_callbacks(self) -> Sequence[L.Callback]:
        given = {type(callback): callback for callback in self.trainer.callbacks}  # type: ignore[attr-defined]
        self.history = given.get(History, self.history)
        return [callback for callback in (self.history, Throughput(), KeptHeap()) if type(callback) not in given]

    # The optimizer.

    @property
    def total_steps(self) -> float:
        return total_steps(self.trainer.max_steps, self.trainer.max_epochs, self.data.plan.steps_per_epoch)

    def rate(self, step: int) -> float:
        return self.schedule.rate(self.lr, step, self.total_steps)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        preflight.check_schedule(self.schedule, self.total_steps)
        preflight.warn_of_rounding(TrainerSettings.of(self.trainer))
        if caution := self.policy.active.caution(self.total_steps):
            terminal.warn(caution)
        # A fused optimizer unscales fp16 gradients inside its step, which is too late to clip them.
        return self.optimizer_options.build(self.backend.to_optimize(self.policy), self.lr, fused=not self.scales_loss)

    def on_train_batch_start(self, step: Step, index: int) -> None:
        super().on_train_batch_start(step, index)
        active = self.policy.active
        if changed := active.turn_to(self.global_step, self.trainer.optimizers[0]):
            self.backend.follow(self)
        if (changed or self.policy.is_untouched) and (description := active.description()):
            log_text(self.trainer, "rotation/active", description, self.global_step + 1)
        self._metrics |= active.metrics()
        self.policy.is_untouched = False

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if routers := self.policy_forward.routers:
            load = self.trainer.strategy.reduce(routers.load, reduce_op="sum")
            load = load / load.mean(1, keepdim=True)
            self._metrics |= {"experts/most_load": load.amax(1).mean(), "experts/least_load": load.amin(1).mean()}
            routers.load = torch.zeros_like(load)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resuming.complete(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        resuming.accept(checkpoint, self)
        if self._trainer is not None:
            self.backend.follow(self)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        return resuming.for_parent(state, self) if resuming.is_handing_back(self._trainer) else state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As ever, except that `state` may lack the frozen weights, as our checkpoints do."""
        if saved := state.get(checkpoints.KEY):  # from ranks that were forked or spawned
            if self._policy is None:
                build = Build(**saved["policy"]["build"])
                self._adopt(Policy(self.source, self.tuning, build, with_digest=self.needs_digest))
                self.policy.place(torch.device("cpu"))
            self.on_load_checkpoint(dict(state))
            self.history.load_state_dict(state["history"])
            state = state["state_dict"]
        if self.is_sharded:
            return self.backend.load_weights(self.policy, resuming.weights_in(dict(state)))
        own = self.state_dict()
        frozen = {f"model.{name}": own[f"model.{name}"] for name in self.policy.unsaved}
        return super().load_state_dict(frozen | dict(state), strict, assign)
