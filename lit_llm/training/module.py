"""The base LightningModule of every objective. Its hooks are thin: other parts do the work."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import lightning as L
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm.batch import Batch, Step
from lit_llm.callbacks.heap import KeptHeap
from lit_llm.callbacks.history import History
from lit_llm.callbacks.text import log_text
from lit_llm.callbacks.throughput import Throughput
from lit_llm.checkpoint import resume
from lit_llm.checkpoint.differences import RunDescription
from lit_llm.checkpoint.format import Checkpoint, as_module_state, weights_in
from lit_llm.checkpoint.io import CheckpointFiles
from lit_llm.compat.lightning import attached_trainer, forget_training_metric, forks_or_spawns
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import UserError, require
from lit_llm.export.exporting import export_adapter, export_model
from lit_llm.export.hub import publish
from lit_llm.export.options import ExportOptions
from lit_llm.model.forward import Forward
from lit_llm.model.layers import checkpoint_layers
from lit_llm.model.loading import ModelSource
from lit_llm.model.logits import LazyLogits
from lit_llm.model.projector import ProjectorOptions
from lit_llm.model.scoring import Scores
from lit_llm.model.self_check import Attention
from lit_llm.module_settings import ModuleSettings
from lit_llm.optim import OptimizerOptions, ScheduleOptions
from lit_llm.options import RecordsArguments, as_options, expanded
from lit_llm.policy import Build, Policy
from lit_llm.run_folder import RunFolder
from lit_llm.strategies.backend import Backend
from lit_llm.strategies.names import backend_of
from lit_llm.trainer_settings import LoopSettings, TrainerSettings, total_steps
from lit_llm.training import memory, preflight
from lit_llm.training.frozen_model import FrozenModel
from lit_llm.training.learning_rate import LearningRate
from lit_llm.training.loss_normalization import Sums
from lit_llm.training.setup import (
    PlacedPolicy,
    allow_tf32,
    checked_forward,
    load_policy,
    source_to_rebuild,
    trained_chat,
)
from lit_llm.training.step_runner import StepRunner
from lit_llm.tuning import Tuning
from lit_llm.tuning.frozen import Frozen, FrozenSettings, Quantize
from lit_llm.tuning.given import as_tuning


class PostTrainingModule(L.LightningModule, RecordsArguments, ABC):
    """A causal language model with a tuning. An objective adds `measure`, and the first three class attributes."""

    objective: ClassVar[str]
    data_class: ClassVar[type[PostTrainingData]]
    default_lr: ClassVar[float]  # with all weights training
    uses_dropout: ClassVar[bool] = True
    sums_log_probs: ClassVar[bool] = False  # whether `measure` scores with `summed`, which the dry run must know

    policy_forward: Forward
    runner: StepRunner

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
            tuning: Which weights move: `Full` (the default), `LoRA` or `Rotation`. In Python, also a `peft.LoraConfig`.
            optimizer: The optimizer and its learning rate.
            schedule: How that rate changes over the run.
            gradient_checkpointing: Keep less in memory, and compute each layer again in the backward pass. With a
                number N, only every Nth layer.
            attention: The kernel: `flash`, `sdpa`, or `plain` for the model's own on one sequence at a time. By default
                the fastest that is exact. One that is named and is not supported is refused.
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
        if isinstance(adapters, str | Path):
            adapters = [adapters]
        projector_fields = None
        if projector is not None:
            options = as_options(ProjectorOptions, projector, "projector")
            projector_fields = {name: expanded(value) for name, value in asdict(options).items()}
        tuning = as_tuning(tuning)
        source = ModelSource(
            pretrained=expanded(pretrained),
            tokenizer_source=expanded(tokenizer),
            revision=revision,
            cache_dir=expanded(cache_dir),
            trust_remote_code=trust_remote_code,
            config_overrides=config_overrides or {},
            random_init=random_init,
            adapters=[expanded(folder) for folder in adapters or []],
            special_tokens=special_tokens or {},
            added_tokens=added_tokens or [],
            resize_embeddings=resize_embeddings,
            projector=projector_fields,
            init_from=tuning.starting_adapter,
        )
        if "tuning" in self.init_args:
            self.init_args["tuning"] = tuning  # as a config can spell it
        optimizer = as_options(OptimizerOptions, optimizer, "optimizer")
        self.settings = ModuleSettings(
            source=source,
            given_tuning=tuning,
            optimizer=optimizer,
            schedule=as_options(ScheduleOptions, schedule, "schedule"),
            default_lr=self.default_lr,
            gradient_checkpointing=gradient_checkpointing,
            attention=attention,
            kernels=kernels,
            compile=compile,
            tf32=tf32,
            router_aux_loss=router_aux_loss,
            module_name=type(self).__name__,
            objective=self.objective,
            data_class=self.data_class,
            uses_dropout=self.uses_dropout,
            sums_log_probs=self.sums_log_probs,
        )
        self.history = History()
        self._policy: Policy | None = None
        self._frozen_models: list[FrozenModel] = []
        self._loop: LoopSettings | None = None  # of the latest fit
        self._has_built_optimizer = False
        self._last_logged: set[str] = set()  # the names of the latest step's metrics
        self._is_set_up = False
        self._checked_for: tuple[torch.device, str, int] | None = None

    # For objectives.

    @abstractmethod
    def measure(self, batch: Batch) -> Sums:
        """The micro-batch's `loss` and other metrics, as sums."""

    def score(self, batch: Batch, summed: bool = False) -> Scores:
        """The log-probs of the batch's targets, or with `summed` their sum, which is cheaper to train on."""
        return self.policy_forward.score(batch, summed)

    def sum_over(self, steps: Iterable[Step], values_of: Callable[[Batch], Tensor]) -> Tensor:
        """The sum of `values_of`, which may call `score`, over the micro-batches of all ranks, without gradients.

        It is for a loss that depends on its whole step. Every rank must call it, as from `on_train_batch_start`.
        """
        return self.runner.total(steps, values_of, is_part_of_step=self.trainer.training)

    def summarize(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """What to log, given the means of `measure`'s sums over a step or a split. An override may add their ratios."""
        return means

    def logits(self, batch: Batch) -> LazyLogits:
        """The logits of the batch's targets, for an objective that sets `settings.logit_loss`."""
        return self.policy_forward.logits(batch)

    def frozen_model(
        self,
        name: str | Path,
        role: str = "frozen model",
        quantize: Quantize | None = None,
        *,
        quantize_setting: str | None = None,
    ) -> FrozenModel:
        """In `__init__`, ask for a second model with the policy's vocabulary.

        Args:
            name: A hub name or a folder.
            role: What messages call it.
            quantize: Keep its layers in 4 bits or in 8.
            quantize_setting: The argument of the module that gives `quantize`, for messages.
        """
        require(isinstance(name, str | Path) and name, f"the {role} must be a hub name or a folder")
        settings = FrozenSettings(self.settings.source_named(expanded(name)), Frozen(quantize), role, quantize_setting)
        self.settings.frozen_models.append(settings)
        self._frozen_models.append(FrozenModel(settings))
        return self._frozen_models[-1]

    @property
    def objective_settings(self) -> dict[str, Any]:
        """The arguments that an objective's module adds, as plain data, for checkpoints and the model card."""
        return {}

    # For users.

    @property
    def lr(self) -> float:
        return self.settings.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.settings.lr = value

    @property
    def source(self) -> ModelSource:
        return self.settings.source

    @property
    def supports_trees(self) -> bool:
        return self.policy_forward.supports_trees

    @property
    def frozen_forwards(self) -> list[Forward]:
        return [frozen.forward for frozen in self._frozen_models]

    @property
    def forward_only_batches(self) -> list[Batch]:
        return self.runner.forward_only_batches

    @property
    def tuning(self) -> Tuning:
        return self.settings.tuning

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.source.tokenizer

    @property
    def policy(self) -> Policy:
        if self._policy is None:
            raise UserError("the module has no model yet: fit or validate it, or use `load_from_checkpoint`")
        return self._policy

    @property
    def is_trained(self) -> bool:
        """Whether its weights have taken a step, or come from a checkpoint."""
        return self._policy is not None and not self._policy.is_untouched

    @property
    def data(self) -> PostTrainingData:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        require(data is not None, f"{type(self).__name__} needs `datamodule={self.data_class.__name__}(...)`")
        return data

    @property
    def backend(self) -> Backend:
        return backend_of(self.trainer.strategy)

    @property
    def total_steps(self) -> float:
        return total_steps(self.trainer.max_steps, self.trainer.max_epochs, self.data.plan.steps_per_epoch)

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

    def whole_policy(self) -> Policy | None:
        """On the first rank, the policy in one piece. Where it is sharded, every rank must call this, or export."""
        policy = self.backend.gather_policy(self.policy) if attached_trainer(self) else self.policy
        return policy and policy.unpacked()

    @property
    def _export_device(self) -> torch.device | None:
        """Where an export is verified, although a stock Trainer moves the model to the CPU when its fit ends."""
        return self.backend.device if attached_trainer(self) else None

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **changes: Any) -> Self:  # type: ignore[override]
        """The module as it was saved, on the CPU. `changes` are arguments, such as where its model has moved to."""
        checkpoint = Checkpoint.read(checkpoint_path)
        moved = {field.name: changes.pop(field.name) for field in fields(ModelSource) if field.name in changes}
        arguments = checkpoint.module_arguments(cls.__name__, changes)
        policy = checkpoint.policy.untrained(**moved)
        policy.kept_extras = RunFolder.around(Path(checkpoint_path)).base_extras
        module = cls(policy.source.pretrained, tuning=policy.tuning, **arguments)
        module._adopt(policy)
        module._load(checkpoint)
        policy.put_towers_back()
        return module.eval()

    # Lightning's hooks: setting up.

    def configure_callbacks(self) -> Sequence[L.Callback]:
        given = {type(callback): callback for callback in self.trainer.callbacks}  # type: ignore[attr-defined]
        self.history = given.get(History, self.history)
        return [callback for callback in (self.history, Throughput(), KeptHeap()) if type(callback) not in given]

    def setup(self, stage: str) -> None:
        self.settings.require_data_class(self.data)
        if stage == "fit":
            self._loop = LoopSettings.of(self.trainer)
            self._has_built_optimizer = False
        self.data.attach(stage, self.tokenizer, self.settings.max_positions)
        preflight.check_strategy(self.settings, TrainerSettings.of(self.trainer), self.backend)
        preflight.check_data(self.settings, self.data.prepared)
        if type(self.trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            self.trainer.strategy.checkpoint_io = CheckpointFiles()
        # What is made in inference mode, such as a gathered weight, could never be trained afterwards.
        self.trainer.validate_loop.inference_mode = False
        self.trainer.test_loop.inference_mode = False
        self._is_set_up = True

    def configure_model(self) -> None:
        if not self._is_set_up:  # a callback such as WeightAveraging calls this from its own, earlier `setup`
            PostTrainingModule.setup(self, self.trainer.state.fn or "fit")
        with torch.device("cpu"):  # Lightning would have the models built on the device, whole
            placed = self._place_policy()
            for frozen in self._frozen_models:
                frozen.load(placed)
            if self.settings.tf32:
                allow_tf32(placed.backend.device)
            self.data.batch_spec = memory.batch_spec(
                placed,
                TrainerSettings.of(self.trainer),
                asked_tokens=self.data.micro_batch_tokens,
                prefix_trees=all(forward.supports_trees for forward in (placed.forward, *self.frozen_forwards)),
            )
        self.runner = StepRunner(placed, self.measure, self.summarize)

    def _place_policy(self) -> PlacedPolicy:
        prepared = self.data.prepared
        backend = self.backend
        if self._policy is None:
            self._adopt(load_policy(self.settings, prepared, backend))
        is_fed = self.policy.build.feature_width == prepared.feature_width
        require(is_fed, "the module was built for data with other features, or with none")
        if self.is_fitting:
            self.policy.chat = trained_chat(prepared) or self.policy.chat
            self.train()
            if self.global_step == 0:
                self.policy.active.plan(self.total_steps)
        self.policy.set_towers_aside()
        backend.materialize(self.policy)
        backend.rewrap()

        longest = prepared.largest("longest")
        conditions = backend.device, backend.precision, longest
        # A model that is sharded already cannot be checked again.
        if self._checked_for is None or (self._checked_for != conditions and not backend.shards):
            self.policy_forward = checked_forward(self.policy, self.settings, backend, longest)
            self._checked_for = conditions
        return PlacedPolicy(self.policy, self.policy_forward, self.settings, backend, longest)

    def _adopt(self, policy: Policy) -> None:
        self._policy = policy
        self.settings.source = policy.source
        self.model = policy.model
        self.outside_model = policy.active.outside_model  # where DDP finds it
        checkpoint_layers(self.model, self.settings.gradient_checkpointing, policy.source.name)

    def configure_optimizers(self) -> Optimizer:
        """A subclass's own optimizer keeps its own rate, and so does one that comes with a scheduler."""
        preflight.check_schedule(self.settings.schedule, self.policy.active, self.total_steps)
        self._has_built_optimizer = True
        decaying, not_decaying = (self.backend.trained_weights(self.policy, names) for names in self.policy.groups)
        # A fused optimizer unscales fp16 gradients inside its step, which is too late to clip them.
        fused = not self.backend.scales_loss
        return self.settings.optimizer.build([(decaying, True), (not_decaying, False)], self.lr, fused=fused)

    def teardown(self, stage: str) -> None:
        self._is_set_up = False
        for frozen in self._frozen_models:
            frozen.unload()
        if self._policy and not self.backend.shards:
            self._policy.put_towers_back()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As ever, except that fp32 buffers stay fp32: `bf16-true` would round rotary frequencies, and so positions."""
        buffers = [(owner, *named) for owner in self.modules() for named in owner.named_buffers(recurse=False)]
        super().to(*args, **kwargs)
        for owner, name, buffer in buffers:
            if buffer.dtype == torch.float32:
                setattr(owner, name, buffer.to(getattr(owner, name).device))
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no Trainer, and so no runner and no optimizer."""
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("runner", "_learning_rate")}

    # Training. One of Lightning's batches is a whole optimizer step.

    @property
    def is_fitting(self) -> bool:
        return attached_trainer(self) is not None and self.trainer.state.fn == "fit"

    @property
    def follows_schedule(self) -> bool:
        """Whether the settings `optimizer` and `schedule` hold, and not a subclass's own `configure_optimizers`."""
        return self._has_built_optimizer and not self.trainer.lr_scheduler_configs

    def on_fit_start(self) -> None:
        assert self._loop is not None
        preflight.check_length(self._loop, self.data.plan.steps_per_epoch)
        preflight.warn_of_rounding(self.backend.precision)
        if not self.follows_schedule:
            preflight.check_own_optimizer(self.trainer.optimizers, self.policy, self.backend)
        self.policy.active.prepare_optimizer(self.trainer.optimizers[0])
        self._learning_rate = LearningRate(
            self.trainer.optimizers[0],
            self.settings,
            follows_schedule=self.follows_schedule,
            has_scheduler=bool(self.trainer.lr_scheduler_configs),
        )

    def on_train_start(self) -> None:
        self.train()  # Lightning leaves the mode as it finds it
        self._learning_rate.set(self.global_step + 1, self.total_steps)

    def on_train_batch_start(self, step: Step, index: int) -> None:
        number = self.global_step + 1
        if active_set := self.runner.begin(step, number, self.trainer.optimizers[0]):
            log_text(self.trainer, "rotation/active", active_set, number)

    def training_step(self, step: Step, index: int) -> Tensor:
        return self.runner.next_loss()

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Callable[[], Any] | None = None) -> None:
        assert closure is not None
        number = self.global_step + 1
        metrics = self.runner.optimize(optimizer, closure)
        for name in self._last_logged - metrics.keys():  # `summarize` may leave a metric out of a step
            forget_training_metric(self.trainer, name)
        self._last_logged = set(metrics)
        self._log_at(number, metrics)
        self._learning_rate.set(number + 1, self.total_steps)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.runner.clip_gradients(optimizer, gradient_clip_val, by_value=gradient_clip_algorithm == "value")

    def optimizer_zero_grad(self, epoch: int, index: int, optimizer: Optimizer) -> None:
        """Lightning asks for this before every backward pass; the runner does it once a step."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Lightning calls this before training and before each validation, when DDP's bucket views must stay."""
        keeps_gradients = attached_trainer(self) is not None and self.backend.keeps_gradients
        super().zero_grad(set_to_none and not keeps_gradients)

    def on_train_end(self) -> None:
        super().zero_grad()

    # Evaluation.

    @property
    def split(self) -> str:
        """The split that the current batch is from."""
        if self.trainer.training:
            return "train"
        return "test" if self.trainer.testing else "validation"

    def validation_step(self, step: Step, index: int) -> None:
        self.runner.evaluate(step)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._log_at(self.global_step, self.runner.end_evaluation("val"))

    def on_test_epoch_end(self) -> None:
        self._log_at(self.global_step, self.runner.end_evaluation("test"))

    def _log_at(self, step: int, metrics: dict[str, Any]) -> None:
        # Lightning takes `step` for the x axis. Every rank has the same values, so their maximum is that value.
        for name, value in (metrics | {"step": float(step)}).items():
            on_bar = name in ("train/loss", "val/loss")
            self.log(name, value, prog_bar=on_bar, batch_size=1, reduce_fx="max", sync_dist=not self.training)

    # Checkpoints.

    @property
    def _frozen_digests(self) -> list[str | None]:
        return [frozen.digest for frozen in self._frozen_models]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        written = Checkpoint(checkpoint)
        written.write_module(self.policy, self.settings, self.objective_settings)
        written.write_frozen_digests(self._frozen_digests)
        written.write_data_state(type(self.data), self.data.state(getattr(self.data, "plan", None)))
        if self._loop:
            written.write_loop_settings(self._loop)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint.of(checkpoint)
        if attached_trainer(self):
            self.data.keep_date(saved.data_state)
            self.data.attach(self.trainer.state.fn or "validate", self.tokenizer, self.settings.max_positions)
            resume.keep_released_defaults(saved, self.settings)
            if self.policy.tuning.resuming(saved.policy.tuning) is not self.policy.tuning:
                self._build_again(self.source.as_in_0_1)
            if resume.has_other_layout(saved, self.settings, self.policy):
                self._build_again(saved.policy.as_in_0_1)
        if self.is_fitting:
            self._resume(saved)
        else:
            resume.require_same_tuning(saved, self.settings)
        saved.restore(self.policy)
        if attached_trainer(self):
            self.backend.rewrap()

    def _resume(self, saved: Checkpoint) -> None:
        assert self._loop is not None
        plan = self.data.plan
        data = self.data.state(plan)
        now = RunDescription(
            self.settings, self.objective_settings, data, self._loop, self.policy, self._frozen_digests
        )
        resumption = resume.decide(saved, now)
        resumption.announce()
        self.history.coming_changes = resumption.dated_changes
        saved.place_loop(plan.steps_per_epoch, self._loop.max_epochs)
        if resumption.restarts_validation:
            saved.forget_validations()

    def _build_again(self, as_in_0_1: bool) -> None:
        """Lightning builds the model before it opens the checkpoint."""
        self.settings.source = source_to_rebuild(self.policy, as_in_0_1)
        self._policy = None
        self._checked_for = None
        del self.model, self.policy_forward, self.runner
        with self.trainer.strategy.tensor_init_context():
            self.configure_model()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """As ever, except on a forked or spawned rank whose fit has ended. Its parent gets a whole checkpoint."""
        state = super().state_dict(*args, **kwargs)
        if not (self.is_fitting and self.trainer.state.finished and forks_or_spawns(self.trainer.strategy)):
            return state
        checkpoint = Checkpoint.for_parent(state, self.global_step, self.history.state)
        self.on_save_checkpoint(checkpoint.stored)
        return checkpoint.stored

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """As ever, except that `state` may lack the frozen weights, as our checkpoints do."""
        if checkpoint := Checkpoint.from_child(state):
            if self._policy is None:
                self.settings.resume_tuning(checkpoint.policy.tuning)
                build = Build(**checkpoint.policy.build)
                source = replace(self.source, as_in_0_1=checkpoint.policy.as_in_0_1)
                self._adopt(Policy(source, self.tuning, build, with_digest=self.settings.needs_digest))
                self.policy.place(torch.device("cpu"))
                self.policy.put_towers_back()
            return self._load(checkpoint)
        if attached_trainer(self) and self.backend.shards:
            return self.backend.load_weights(self.policy, weights_in(state))
        own = self.model.state_dict()
        frozen = as_module_state({name: own[name] for name in self.policy.unsaved})
        return super().load_state_dict(frozen | dict(state), strict, assign)

    def _load(self, checkpoint: Checkpoint) -> None:
        self.on_load_checkpoint(checkpoint.stored)
        self.load_state_dict(checkpoint.module_state)
        self.history.state = checkpoint.history
