"""The differences between a checkpoint's run and the run that would resume it, each with its old and new value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lit_llm.checkpoint.format import Checkpoint, as_plain_data
from lit_llm.data.module import DataState
from lit_llm.module_settings import ModuleSettings
from lit_llm.policy import Policy
from lit_llm.terminal import counted
from lit_llm.trainer_settings import LoopSettings, total_steps

# By the name that a message gives it, each setting's value in the checkpoint and its value now.
Comparison = dict[str, tuple[Any, Any]]

_FLAGS_WITH_MOMENTS = ("amsgrad", "centered")  # each gives the optimizer a further tensor for every weight
_LOOP_NAMES = {
    "gradient_clip_val": "trainer.gradient_clip_val",
    "gradient_clip_algorithm": "trainer.gradient_clip_algorithm",
    "precision": "trainer.precision",
    "min_steps": "trainer.min_steps",
    "min_epochs": "trainer.min_epochs",
    "patience": "validation.patience",
    "min_delta": "validation.min_delta",
}


@dataclass(frozen=True)
class RunDescription:
    """All that decides a run's result. Without a `policy`, as in `check`, its weights are not compared."""

    settings: ModuleSettings
    objective_settings: dict[str, Any]
    data: DataState
    loop: LoopSettings
    policy: Policy | None = None
    frozen_digests: Sequence[str | None] = ()

    @property
    def total_steps(self) -> float:
        assert self.data.steps_per_epoch is not None
        return self.loop.total_steps(self.data.steps_per_epoch)


def of_tuning(checkpoint: Checkpoint, settings: ModuleSettings) -> list[str]:
    return _named({"the tuning": (checkpoint.policy.tuning, settings.tuning.describe())})


def of_identity(checkpoint: Checkpoint, now: RunDescription) -> list[str]:
    """Those after which the stored weights, moments or position in the data would belong to another run."""
    saved = checkpoint.policy
    settings = now.settings
    comparison: Comparison = {
        "the objective": (checkpoint.objective, settings.objective),
        "the optimizer": (checkpoint.optimizer_name, settings.optimizer.name),
        "config_overrides": (saved.origin["config_overrides"], settings.source.config_overrides),
        "random_init": (saved.origin["random_init"], settings.source.random_init),
    }
    if saved.origin.get("projector"):
        is_alone = (settings.source.projector or {}).get("alone", False)
        comparison["projector.alone"] = saved.origin["projector"].get("alone", False), is_alone
    saved_args = checkpoint.optimizer_settings.get("args") or {}
    for flag in _FLAGS_WITH_MOMENTS:
        comparison[f"optimizer.args.{flag}"] = (
            saved_args.get(flag, False),
            (settings.optimizer.args or {}).get(flag, False),
        )
    policy = now.policy
    if policy and saved.start and policy.start and saved.start != policy.start:
        comparison["the model"] = f"{saved.name} (weights {saved.start})", f"{settings.source.name} ({policy.start})"
    if policy and policy.projector and saved.origin.get("projector"):
        comparison["projector.trainable"] = saved.origin["projector"]["trainable"], policy.trains_projector
    reference = checkpoint.reference
    if reference and settings.has_reference:
        comparison["the reference"] = reference.name or "step 0", settings.reference or "step 0"
    saved_data = checkpoint.data_state
    of_steps = _of_steps(saved_data, now.data) if saved_data else []
    return of_tuning(checkpoint, settings) + _named(comparison) + of_steps


def _of_steps(saved: DataState, now: DataState) -> list[str]:
    """All of the data that must agree for the same examples to make each step."""
    comparison: Comparison = {
        "seed_everything": (saved.seed, now.seed),
        "global_batch_size": (saved.global_batch_size, now.global_batch_size),
        "global_batch_tokens": (saved.global_batch_tokens, now.global_batch_tokens),
        "shuffle (which trainer.overfit_batches turns off)": (saved.shuffle, now.shuffle),
        "the sources' weights": (saved.source_weights, now.source_weights),
        "the number of training examples": (saved.examples, now.examples),
    }
    if saved.digest != now.digest:
        comparison |= {f"data.{name}": (was, now.settings.get(name)) for name, was in saved.settings.items()}
        comparison["the digest of the training tokens"] = saved.digest[:8], now.digest[:8]
    found = _named(comparison)
    if found or saved.steps_per_epoch is None:
        return found
    name = "the number of steps in an epoch (set by trainer.limit_train_batches, overfit_batches or fast_dev_run)"
    return _named({name: (saved.steps_per_epoch, now.steps_per_epoch)})


def of_corrections(checkpoint: Checkpoint, now: RunDescription, split: str) -> list[str]:
    """The corrections that are made to a split's rows, if the checkpoint's run made none, as the first release's."""
    saved = checkpoint.data_state
    if not saved or not saved.settings.get("legacy_rows", True):
        return []
    if split == "train" and saved.digest == now.data.digest:
        return []
    return [f"now {name} ({counted(rows, 'row')})" for name, rows in now.data.corrections.get(split, {}).items()]


def of_course(checkpoint: Checkpoint, now: RunDescription) -> list[str]:
    """Those that change the steps still to come, or where the run ends."""
    settings = now.settings
    saved_loop = checkpoint.loop_settings
    comparison: Comparison = {
        "the module's class": (checkpoint.module_name, settings.module_name),
        "optimizer": (checkpoint.optimizer_settings, asdict(settings.optimizer) | {"lr": settings.lr}),
        "schedule": (checkpoint.schedule_settings, asdict(settings.schedule)),
    }
    for field in _LOOP_NAMES.keys() & saved_loop.keys():
        comparison[_LOOP_NAMES[field]] = saved_loop[field], getattr(now.loop, field)
    if "val_check_interval" in saved_loop and now.data.validation_rows:
        was = _interval(saved_loop["val_check_interval"], saved_loop["check_val_every_n_epoch"])
        comparison["validation"] = was, _interval(now.loop.val_check_interval, now.loop.check_val_every_n_epoch)
    return _named(dict(sorted(comparison.items()))) + _of_length(checkpoint, now)


def _interval(steps: float | None, epochs: int | None) -> str:
    if isinstance(steps, int) and epochs is None:
        return f"at every_n_steps {steps}"
    return f"at val_check_interval {steps} and check_val_every_n_epoch {epochs}"


def _of_length(checkpoint: Checkpoint, now: RunDescription) -> list[str]:
    saved = checkpoint.loop_settings
    if "max_steps" not in saved:
        return _of_last_rate(checkpoint, now)
    assert now.data.steps_per_epoch is not None
    was = total_steps(saved["max_steps"], saved["max_epochs"], now.data.steps_per_epoch)
    limits = _named({f"trainer.{name}": (saved[name], getattr(now.loop, name)) for name in ("max_steps", "max_epochs")})
    lengths = _named({"the number of steps": (was, now.total_steps)})
    return [f"{length} ({', '.join(limits)})" for length in lengths]


def _of_last_rate(checkpoint: Checkpoint, now: RunDescription) -> list[str]:
    """A checkpoint of 0.1.0 lacks its run's length, but another length shows in the schedule's last rate."""
    if "train/lr" not in checkpoint.history.last:
        return []
    step, was = checkpoint.history.last["train/lr"]
    rate = now.settings.schedule.rate(now.settings.lr, step, now.total_steps)
    if math.isclose(was, rate, rel_tol=1e-6):
        return []
    return [f"the learning rate of step {step:,} was {was:.4g} and is {rate:.4g} in a run of {now.total_steps:,} steps"]


def of_validation_loss(checkpoint: Checkpoint, now: RunDescription) -> list[str]:
    """Those that change what the monitored metric measures: the metric, the objective's settings, and the rows."""
    comparison: Comparison = {
        f"model.{name}": (was, now.objective_settings.get(name)) for name, was in checkpoint.objective_settings.items()
    }
    digests = zip(now.settings.frozen_models, checkpoint.frozen_digests, now.frozen_digests, strict=False)
    comparison |= {f"the digest of the {frozen.role}'s weights": (was, new) for frozen, was, new in digests if was}
    comparison["model.router_aux_loss"] = checkpoint.router_aux_loss, now.settings.router_aux_loss
    monitor = checkpoint.loop_settings.get("monitor", "loss")
    comparison["validation.monitor"] = monitor, now.loop.monitor
    if monitor == now.loop.monitor:
        comparison["validation.max_new_tokens"] = checkpoint.loop_settings.get("answer_tokens"), now.loop.answer_tokens
    saved = checkpoint.data_state
    if saved and saved.validation_rows not in (None, now.data.validation_rows):
        comparison["the number of validation rows"] = saved.validation_rows, now.data.validation_rows
    elif saved and saved.validation_digest:
        comparison["the digest of the validation rows"] = saved.validation_digest, now.data.validation_digest
    if "limit_val_batches" in checkpoint.loop_settings and now.data.validation_rows:
        # As text, since one batch is 1 and all batches are 1.0.
        was = checkpoint.loop_settings["limit_val_batches"]
        comparison["trainer.limit_val_batches"] = str(was), str(now.loop.limit_val_batches)
    corrections = of_corrections(checkpoint, now, "validation")
    return _named(comparison) + [f"in the validation rows' sources, {correction}" for correction in corrections]


def _named(comparison: Comparison) -> list[str]:
    return [line for name, values in comparison.items() for line in _lines(name, *as_plain_data(values))]


def _lines(name: str, was: Any, now: Any) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        if was.get("class_path") != now.get("class_path"):
            yield from _lines(name, was.get("class_path"), now.get("class_path"))
            return
        for key in was | now:
            yield from _lines(name if key == "init_args" else f"{name}.{key}", was.get(key), now.get(key))
    elif was != now:
        yield f"{name} was {_shown(was)} and is {_shown(now)}"


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)
