"""Private names of DeepSpeed. It has no types, and is imported only when a run uses it."""

from typing import Any

from torch import nn


def master_fragment(weight: Any) -> Any:
    """In stages 1 and 2, this rank's slice of a master weight, or None. The public getters all-gather the whole."""
    return weight._hp_mapping


def link_moments(zero_optimizer: Any) -> None:
    """DeepSpeed links weights to their moments once, after the first group's step, when the others have none."""
    zero_optimizer._hp_optimizer_states_linked = False
    zero_optimizer._lazy_init_hp_params_optimizer_state()


def remove_gathering_hooks(module: nn.Module) -> None:
    """Stage 3 hooks every module, and keeps no handles by which to exempt one."""
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()
