"""What a module puts in a checkpoint, and what it makes sure of when it takes one."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import lightning as L

from lit_llm.checkpoint import format as checkpoints

if TYPE_CHECKING:
    from lit_llm.training.module import PostTrainingModule

_PREFIX = "model."


def weights_in(state: dict[str, Any]) -> dict[str, Any]:
    """Of a module's state, the policy's part, by the policy's own names."""
    return {name.removeprefix(_PREFIX): one for name, one in state.items() if name.startswith(_PREFIX)}


def complete(checkpoint: dict[str, Any], module: "PostTrainingModule") -> None:
    state = checkpoint["state_dict"]
    others = {name: one for name, one in state.items() if not name.startswith(_PREFIX)}
    own = module.policy.to_save(weights_in(state))
    checkpoint["state_dict"] = others | {_PREFIX + name: one for name, one in own.items()}
    checkpoint[checkpoints.KEY] = {
        "format_version": checkpoints.FORMAT_VERSION,
        "module": type(module).__name__,
        "policy": module.policy.describe(),
        "settings": {
            "optimizer": asdict(module.optimizer_options) | {"lr": module.lr},
            "schedule": asdict(module.schedule),
            "gradient_checkpointing": module.gradient_checkpointing,
            "attention": module.attention,
            "kernels": module.kernels,
            "compile": module.compiles,
            "tf32": module.tf32,
            "router_aux_loss": module.router_aux_loss,
        },
        "objective_name": module.objective,
        "objective": module.objective_settings,
    }


def is_handing_back(trainer: L.Trainer | None) -> bool:
    """Whether a rank that was forked or spawned, as from a notebook, has ended its fit."""
    if trainer is None or getattr(trainer.strategy, "_start_method", "popen") == "popen":
        return False
    return trainer.state.finished and trainer.state.fn == "fit"


def for_parent(state: dict[str, Any], module: "PostTrainingModule") -> dict[str, Any]:
    """Lightning passes on only a module's state, and the parent has no model yet. So that state is a checkpoint."""
    checkpoint = {"state_dict": state, "global_step": module.global_step, "history": module.history.state_dict()}
    module.on_save_checkpoint(checkpoint)
    return checkpoint


def accept(checkpoint: dict[str, Any], module: "PostTrainingModule") -> None:
    saved, policy = checkpoints.entry(checkpoint), module.policy
    same: dict[str, tuple[Any, Any]] = {"the tuning": (saved["policy"]["tuning"], module.tuning.describe())}
    if module.is_fitting:
        was = saved["policy"]
        same["the objective"] = saved["objective_name"], module.objective
        same["the optimizer"] = saved["settings"]["optimizer"]["name"], module.optimizer_options.name
        same["config_overrides"] = was["origin"]["config_overrides"], module.source.config_overrides
        if was["start"] and policy.start and was["start"] != policy.start:
            same["the model"] = f"{was['name']} (weights {was['start']})", f"{module.source.name} ({policy.start})"
    checkpoints.require_same(same)
    # The optimizer's state is that of the last step's active set.
    policy.active.turn_to(max(checkpoint["global_step"] - 1, 0))
    policy.accept(weights_in(checkpoint["state_dict"]), saved["policy"])
    if module.is_fitting:
        checkpoints.rewind_epoch(checkpoint, module.data.plan.steps_per_epoch)
        _take_settings_from_config(checkpoint, module)


def _take_settings_from_config(checkpoint: dict[str, Any], module: "PostTrainingModule") -> None:
    """A checkpoint gives the optimizer its moments only, so that a change to its settings takes effect."""
    kinds = [decays for names, decays in zip(module.policy.groups, (True, False), strict=True) if names]
    asked = module.optimizer_options.group_settings(kinds, module.lr, fused=not module.scales_loss)
    for state in checkpoint.get("optimizer_states", []):
        state["param_groups"] = [old | new for old, new in zip(state["param_groups"], asked, strict=True)]
