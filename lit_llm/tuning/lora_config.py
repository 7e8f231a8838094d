"""Puts LoRA's targets into peft's config by their full names, and says what has been adapted."""

import re
from collections.abc import Iterable
from types import SimpleNamespace

from peft import LoraConfig
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import PreTrainedModel

from lit_llm import terminal
from lit_llm.errors import require
from lit_llm.model.towers import is_within, tower_names
from lit_llm.tuning.lora_targets import ROUTERS, DefaultTargets, text_names

EXPERTS = "the routed experts"

# peft adds an expert's adapter to the weight, and these options need the adapter's input or output by itself.
_NOT_FOR_EXPERTS = {
    "lora_dropout": "dropout",
    "use_dora": "DoRA",
    "lora_bias": "lora_bias",
    "alora_invocation_tokens": "aLoRA",
    "velora_config": "VeLoRA",
    "kasa_config": "KaSA",
}


def choose_targets(config: LoraConfig, model: PreTrainedModel) -> dict[str, str]:
    """Change `config` to name layers of the text model alone. Gives what the default leaves out, with the reasons."""
    names = text_names(model)
    towers = tower_names(model)
    if towers and config.modules_to_save:
        config.modules_to_save = matching(config.modules_to_save, names)
    is_default = isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear"
    if is_default:
        return _choose_defaults(config, model, names)
    if towers and config.target_modules:
        _keep_out_of_towers(config, model, names, towers)
    return {}


def _choose_defaults(config: LoraConfig, model: PreTrainedModel, names: dict[str, list[str]]) -> dict[str, str]:
    targets = DefaultTargets.of(model)
    excluded = matching(config.exclude_modules, names)
    config.target_modules = set(targets.linears)
    left_out = targets.left_out
    if not targets.experts or config.target_parameters is not None:
        config.exclude_modules = set(excluded) or config.exclude_modules
        return left_out

    unwanted = [*excluded, *matching(config.modules_to_save, names)]
    unwanted += matching(config.exclude_modules, {name: [name] for name in targets.experts})
    experts = [name for name in targets.experts if not is_within(name, unwanted)]
    config.exclude_modules = set(excluded) or (None if unwanted else config.exclude_modules)
    obstacles = [name for option, name in _NOT_FOR_EXPERTS.items() if getattr(config, option, None)]
    if obstacles:
        return left_out | {EXPERTS: f"peft cannot adapt them with {obstacles[0]}"}
    if not experts:
        return left_out | {EXPERTS: "the settings exclude them"}
    config.target_parameters = experts
    # One parameter holds the gate and the up projection, and each of the two gets a rank of r.
    fused = dict.fromkeys(re.escape(".".join(name.split(".")[-2:])) for name in experts if "gate_up" in name)
    config.rank_pattern = config.rank_pattern | {key: config.rank_pattern.get(key, 2 * config.r) for key in fused}
    alpha = 2 * config.lora_alpha
    config.alpha_pattern = config.alpha_pattern | {key: config.alpha_pattern.get(key, alpha) for key in fused}
    return left_out


def _keep_out_of_towers(
    config: LoraConfig, model: PreTrainedModel, names: dict[str, list[str]], towers: list[str]
) -> None:
    excluded = matching(config.exclude_modules, names)
    wanted = [name for name, aliases in names.items() if any(_is_target(config, alias) for alias in aliases)]
    unreached = f"{', '.join(towers)}, which text never reaches"
    if not wanted:
        is_in_towers = any(_is_target(config, name) for name, _ in model.named_modules())
        require(not is_in_towers, f"target_modules matches only layers of {unreached}")
        return  # peft says that nothing matches
    for target in [] if isinstance(config.target_modules, str) else sorted(config.target_modules):
        if not matching([target], names):
            terminal.warn(f'LoRA leaves out "{target}": it is only in {unreached}')
    config.target_modules = set(wanted)
    config.exclude_modules = set(excluded) or config.exclude_modules


def _is_target(config: LoraConfig, name: str) -> bool:
    settings = SimpleNamespace(**vars(config) | {"exclude_modules": None, "modules_to_save": None})
    return bool(check_target_module_exists(settings, name))


def matching(wanted: Iterable[str] | str | None, names: dict[str, list[str]]) -> list[str]:
    """The modules of which one name has a wanted ending, or matches the one regular expression."""
    if not wanted:
        return []
    pattern = wanted if isinstance(wanted, str) else rf"(.*\.)?({'|'.join(map(re.escape, wanted))})"
    return [name for name, aliases in names.items() if any(re.fullmatch(pattern, alias) for alias in aliases)]


def describe_targets(model: nn.Module, left_out: dict[str, str]) -> str:
    """Such as "q_proj, v_proj and the routed experts; not the routers"."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    stacked = {
        module for module in layers.values() if isinstance(module, ParamWrapper) and module.get_param().ndim == 3
    }
    adapted = _short_names(name for name, module in layers.items() if module not in stacked)
    clauses = [_listed([*adapted, EXPERTS] if stacked else adapted)]
    for reason in dict.fromkeys(left_out.values()):
        names = _short_names(name for name in left_out if left_out[name] == reason)
        clauses.append("not the routers" if reason == ROUTERS else f"not {_listed(names)} ({reason})")
    return "; ".join(clauses)


def _short_names(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2] for name in names))


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
