"""DeepSpeed's config: ours, or the user's JSON with its `auto` values filled in and its conflicts named."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_llm import terminal
from lit_llm.errors import UserError, require
from lit_llm.optim import OptimizerOptions

AUTO = "auto"
_BY_THE_PLAN = "the plan of steps decides that; use data.global_batch_size and data.micro_batch_tokens"

# DeepSpeed takes these with `stage3_` before them and without, but not both ways at once.
_STAGE_3_SIZES = ("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
# How any schedule of ours warms up.
_OUR_WARMUP = {"warmup_type": "linear", "warmup_min_lr": 0}


@dataclass(frozen=True)
class RunFacts:
    """What DeepSpeed's config must agree with."""

    precision: str
    clip: float
    optimizer: OptimizerOptions
    lr: float
    width: int


def read(config: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(config, dict):
        return config
    path = Path(config).expanduser()
    shipped = [folder / config for folder in Path(__file__).parents[1:3] if config.startswith("configs/")]
    path = next((one for one in (path, *shipped) if one.is_file()), path)
    require(path.is_file(), f"there is no DeepSpeed config {config}")
    try:
        written = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{config} is not valid JSON: {error}") from error
    require(isinstance(written, dict), f"{config} must hold a JSON object")
    return written


def completed(given: dict[str, Any], run: RunFacts, name: str) -> dict[str, Any]:
    """The config to start DeepSpeed with. `name` is what to call `given` in a message."""
    config = copy.deepcopy(given)
    is_bf16 = run.precision.startswith("bf16")
    conflicts = _optimizer_conflicts(config.pop("optimizer", {}), run)
    schedule = _written(config.pop("scheduler", {}).get("params", {}))
    if written := [key for key, value in schedule.items() if value != _OUR_WARMUP.get(key)]:
        conflicts.append(f"scheduler sets {', '.join(written)}, but model.schedule decides the rate")
    for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
        if (value := config.pop(key, AUTO)) != AUTO:
            conflicts.append(f'{key} is {value}, but {_BY_THE_PLAN}, and write "auto" here')
    fixed = {
        "gradient_clipping": (run.clip, "trainer.gradient_clip_val"),
        "bf16.enabled": (is_bf16, f"trainer.precision {run.precision}"),
        "fp16.enabled": (False, f"trainer.precision {run.precision}"),
        "torch_autocast.enabled": (False, f"trainer.precision {run.precision}"),
    }
    for key, (ours, setting) in fixed.items():
        *outer, last = key.split(".")
        group = config.setdefault(outer[0], {}) if outer else config
        if group.get(last, AUTO) not in (AUTO, ours):
            conflicts.append(f"{key} is {json.dumps(group[last])}, but {setting} makes it {json.dumps(ours)}")
        group[last] = ours
    zero = config.setdefault("zero_optimization", {})
    if zero.get("stage") not in (1, 2, 3):
        conflicts.append(f"zero_optimization.stage is {zero.get('stage', 'not set')}, and must be 1, 2 or 3")
    if "activation_checkpointing" in config:
        conflicts.append("activation_checkpointing is set, but the model never calls it; use gradient_checkpointing")
    conflicts += _other_engines(config)
    require(not conflicts, f"{name} conflicts with the run: " + "; ".join(conflicts))

    if config.pop("compile", None) is not None:
        terminal.note(f"The compile section of {name} has no effect: ZeRO runs uncompiled, with lit-llm's kernels")
    if zero.pop("round_robin_gradients", False) is True and zero["stage"] < 3:
        terminal.note(f"round_robin_gradients in {name} is switched off: with it, DeepSpeed mixes up saved weights")
    zero |= {f"stage3_{key}": zero.pop(key) for key in _STAGE_3_SIZES if key in zero}

    # transformers' sizes for `auto`, and ours where nothing is written: DeepSpeed's own take gigabytes for any model.
    sizes = {"reduce_bucket_size": run.width**2, "allgather_bucket_size": 8 * run.width**2}
    if zero["stage"] == 3:
        sizes |= {
            "stage3_prefetch_bucket_size": int(0.9 * run.width**2),
            "stage3_param_persistence_threshold": 10 * run.width,
        }
        # About a layer, and three. With DeepSpeed's own billion, a small model would stay whole on every rank.
        sizes |= {"stage3_max_reuse_distance": 12 * run.width**2, "stage3_max_live_parameters": 36 * run.width**2}
    zero |= {key: size for key, size in sizes.items() if zero.get(key, AUTO) == AUTO}
    if is_bf16:
        config.setdefault("data_types", {"grad_accum_dtype": "fp32"} if zero["stage"] > 1 else {})
    steps = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    any_optimizer = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return _written(config) | steps | any_optimizer


def _other_engines(config: dict[str, Any]) -> list[str]:
    """The parts of DeepSpeed beside ZeRO that other trainers' files switch on."""
    conflicts = []
    if config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
        conflicts.append("tensor_parallel is set; for tensor parallelism, use the strategy ModelParallel")
    if config.get("sequence_parallel_size", 1) > 1:
        conflicts.append("sequence_parallel_size is set; for context parallelism, use the strategy ModelParallel")
    if config.get("fp8", {}).get("enabled") is True:
        conflicts.append("fp8.enabled is true, and lit-llm does not train in FP8")
    return conflicts


def _optimizer_conflicts(written: dict[str, Any], run: RunFacts) -> list[str]:
    """The optimizer is always ours, so a section on it may only repeat what ours is."""
    options = run.optimizer
    conflicts = []
    if written.get("type", options.name).lower() != options.name.lower():
        conflicts.append(f"optimizer.type is {written['type']}, but model.optimizer.name is {options.name}")
    ours = options.group_settings(run.lr)
    for key, value in _written(written.get("params", {})).items():
        if json.dumps(value) != json.dumps(ours.get(key)) and value != ours.get(key):
            conflicts.append(f"optimizer.params.{key} is {value}, but model.optimizer has {ours.get(key, 'none')}")
    return conflicts


def _written(config: dict[str, Any]) -> dict[str, Any]:
    """Without the `auto` values, for which DeepSpeed's defaults then stand."""
    kept = {key: value for key, value in config.items() if value != AUTO}
    return {key: _written(value) if isinstance(value, dict) else value for key, value in kept.items()}
