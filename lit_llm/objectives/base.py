"""What the modules of all objectives share: their settings, the model, the optimizer, checkpoints and the export."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import lightning as L
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_llm import checkpoint as checkpoints
from lit_llm import terminal
from lit_llm.batch import Batch
from lit_llm.callbacks.throughput import Throughput
from lit_llm.data.module import PostTrainingData
from lit_llm.errors import UserError, require
from lit_llm.model.loading import Origin
from lit_llm.model.memory import fitting_tokens
from lit_llm.model.scoring import Scores
from lit_llm.model.self_check import choose_route
from lit_llm.objectives import preflight
from lit_llm.objectives.stepping import SteppingModule
from lit_llm.optim import OptimizerOptions, ScheduleOptions
from lit_llm.options import as_options
from lit_llm.policy import Policy
from lit_llm.tuning import Full, Tuning


class PostTrainingModule(SteppingModule):
    """A causal language model with a tuning. An objective adds `measure`, and these two class attributes."""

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
        config_overrides: dict[str, Any] | None = None,
        random_init: bool = False,
        adapters: str | list[str] | None = None,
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
            tuning: Which weights move: `Full` (the default) or `LoRA`.
            optimizer: The optimizer and its learning rate.
            schedule: How that rate changes over the run.
            gradient_checkpointing: Keep less in memory, and compute each layer again in the backward pass.
            tf32: Let a CUDA device round the inputs of fp32 matrix products, which is faster.
            config_overrides: Changes to the model's config, such as its rotary scaling.
            random_init: Take only the config and tokenizer from `pretrained`, and start from random weights.
            adapters: Folders of LoRA adapters to merge into the model first, in order.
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
        )
        self.tuning = Tuning.from_description(tuning) if isinstance(tuning, dict) else tuning or Full()
        self.optimizer_options = as_options(OptimizerOptions, optimizer, "optimizer")
        self.optimizer_options.check()
        self.schedule = as_options(ScheduleOptions, schedule, "schedule")
        lr = self.optimizer_options.lr
        self.lr = self.default_lr * self.tuning.lr_factor if lr is None else lr
        require(self.schedule.min_lr <= self.lr, f"schedule.min_lr is above the peak rate of {self.lr:g}")
        self.gradient_checkpointing, self.tf32 = gradient_checkpointing, tf32
        self._policy: Policy | None = None
        self._checked_for: tuple[Any, ...] | None = None

    def score(self, batch: Batch, summed: bool = False) -> Scores:
        """The log-probs of the batch's targets, or with `summed` their sum, which is cheaper to train on."""
        return self.route.score(self.model, batch, summed)

    def export(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model for plain transformers, with adapters merged, its tokenizer and its chat template."""
        if self._trainer is None or self.trainer.is_global_zero:
            self.policy.export(Path(folder), overwrite)

    def export_adapter(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the LoRA adapter alone, for peft."""
        if self._trainer is None or self.trainer.is_global_zero:
            self.policy.export_adapter(Path(folder), overwrite)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **changes: Any) -> Self:  # type: ignore[override]
        """The module as it was saved, on the host. `changes` say where its model or adapters have moved to."""
        checkpoint = checkpoints.read(checkpoint_path)
        saved = checkpoints.entry(checkpoint)
        policy = Policy.from_description(saved["policy"], **changes)
        settings = saved["settings"] | (saved["objective"] if saved["module"] == cls.__name__ else {})
        module = cls(policy.origin.pretrained, tuning=policy.tuning, **settings)
        module._adopt(policy)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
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
        return self.route.kernel is not None

    @property
    def fitting_tokens(self) -> int:
        return fitting_tokens(self.model, self.gradient_checkpointing)

    def accept(self, data: PostTrainingData) -> None:
        wanted, given = self.data_class.__name__, type(data).__name__
        require(isinstance(data, self.data_class), f"{type(self).__name__} needs {wanted} as its data, not {given}")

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

    def configure_model(self) -> None:
        prepared = self.data.prepared
        preflight.check_trainer(self.trainer)
        preflight.check_fit(self.origin, prepared)
        if self._policy is None:
            self._adopt(Policy(self.origin, self.tuning, preflight.plan_build(self.origin, prepared, self.trainer)))
        if self.trainer.state.fn == "fit":
            self.policy.chat = preflight.trained_chat(prepared) or self.policy.chat
            self.train()

        device = self.trainer.strategy.root_device
        self.model.to(device)
        if self._checked_for != (conditions := (device, self.trainer.precision, prepared.largest("longest"))):
            self.route = choose_route(self.model, conditions[-1], self.trainer.precision_plugin.forward_context)
            self._checked_for = conditions
            if self.route.reason:
                terminal.note(f"{self.origin.name} takes the plain path, one sequence at a time: {self.route.reason}")
        if self.tf32 and device.type == "cuda":
            torch.set_float32_matmul_precision("high")
        elif self.tf32:
            terminal.note(f"tf32 has no effect on a {device.type.upper()}")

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
        return [] if has_one else [Throughput()]

    # The optimizer.

    @property
    def total_steps(self) -> float:
        """The length of the run, which is infinite if only time or a callback ends it."""
        steps, epochs = self.trainer.max_steps, self.trainer.max_epochs
        by_epochs = math.inf if epochs in (None, -1) else (epochs or 0) * self.data.plan.steps_per_epoch
        return min(math.inf if steps == -1 else steps, by_epochs)

    def rate(self, step: int) -> float:
        return self.schedule.rate(self.lr, step, self.total_steps)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        preflight.check_schedule(self.schedule, self.total_steps)
        # A fused optimizer unscales fp16 gradients inside its step, which is too late to clip them.
        optimizer = self.optimizer_options.build(self.model, self.lr, fused=not self.scales_loss)
        asked = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]

        def keep_settings(_: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
            """A checkpoint gives the moments. The settings are the config's, so a change to them takes effect."""
            return state | {"param_groups": [old | new for old, new in zip(state["param_groups"], asked, strict=True)]}

        optimizer.register_load_state_dict_pre_hook(keep_settings)
        return optimizer

    # Checkpoints.

    @property
    def objective_settings(self) -> dict[str, Any]:
        """The arguments that an objective's module adds to these, as plain data."""
        return {}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name in self.policy.unsaved:
            checkpoint["state_dict"].pop(f"model.{name}", None)
        checkpoint[checkpoints.KEY] = {
            "format_version": checkpoints.FORMAT_VERSION,
            "module": type(self).__name__,
            "policy": self.policy.describe(),
            "settings": {
                "optimizer": asdict(self.optimizer_options) | {"lr": self.lr},
                "schedule": asdict(self.schedule),
                "gradient_checkpointing": self.gradient_checkpointing,
                "tf32": self.tf32,
            },
            "objective": self.objective_settings,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoints.entry(checkpoint)
        same: dict[str, tuple[Any, Any]] = {"the tuning": (saved["policy"]["tuning"], self.tuning.describe())}
        if self._trainer is not None and self.trainer.state.fn == "fit":
            same["the module"] = saved["module"], type(self).__name__
            same["the optimizer"] = saved["settings"]["optimizer"]["name"], self.optimizer_options.name
            same["config_overrides"] = saved["policy"]["origin"]["config_overrides"], self.origin.config_overrides
            checkpoints.rewind_epoch(checkpoint, self.data.plan.steps_per_epoch)
        checkpoints.require_same(same)
        state = checkpoint["state_dict"]
        own = {name.removeprefix("model."): state.pop(name) for name in list(state) if name.startswith("model.")}
        state |= {f"model.{name}": one for name, one in self.policy.completed(own, saved["policy"]).items()}
        self.policy.restore_chat(saved["policy"])


def _named(value: Any) -> Any:
    """A path as text, with `~` spelled out. Anything else stays as it is."""
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111
