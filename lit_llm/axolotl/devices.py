"""The strategy, the precision, and the other keys for speed and memory that have a setting here."""

import os
import re
from typing import Any

from lit_llm.axolotl.conversion import Section
from lit_llm.axolotl.keys import DEVICES, NO_EFFECT, settle_the_rest
from lit_llm.errors import require
from lit_llm.terminal import counted

STRATEGY = "trainer.strategy"

_MODEL_PARALLEL_KEYS = {
    "tensor_parallel_size": "tensor",
    "sequence_parallel_degree": "context",
    "context_parallel_size": "context",
    "expert_parallel_size": "expert",
}
_DATA_PARALLEL_KEYS = ("dp_shard_size", "dp_replicate_size")
_SHARDING_KEYS = ("deepspeed", "fsdp", "fsdp_config", *_MODEL_PARALLEL_KEYS, *_DATA_PARALLEL_KEYS)


def is_sharded(config: Section) -> bool:
    return config.conversion.value_of(f"{STRATEGY}.class_path") not in (None, "lit_llm.DDP")


def data_ranks(config: Section, gpus: int | None) -> int:
    """How many GPUs get different rows under Axolotl, of `gpus` or of as many as the config implies."""
    sizes = _model_parallel_sizes(config)
    with_same_rows = sizes.get("tensor", 1) * sizes.get("context", 1)
    if config.get("use_ray", bool):
        workers = config.positive("ray_num_workers", int, 1)
        config.put("ray.num_workers", workers, "use_ray", "ray_num_workers")
        gpus = gpus or workers
    if gpus:
        require(gpus % with_same_rows == 0, f"{counted(gpus, 'GPU')} cannot be split into groups of {with_same_rows}")
        return gpus // with_same_rows
    shards, replicas = (config.positive(key, int, 1) for key in _DATA_PARALLEL_KEYS)
    ranks = shards * replicas * sizes.get("expert", 1)
    config.differs(
        f"a step has the size that Axolotl gives it on {counted(ranks * with_same_rows, 'GPU')}, "
        "and keeps that size on any number. For another, convert with --gpus",
        "micro_batch_size",
    )
    return ranks


def _model_parallel_sizes(config: Section) -> dict[str, int]:
    return {name: config.get(key, int) for key, name in _MODEL_PARALLEL_KEYS.items() if config.get(key, int, 1) > 1}


def translate_devices(config: Section) -> None:
    fsdp = config.within("fsdp_config", config.get("fsdp_config", dict, {}))
    _checkpointing(config, fsdp)
    _strategy(config, fsdp)
    settle_the_rest(fsdp, {DEVICES: "*"}, {})
    config.skip(NO_EFFECT, *_SHARDING_KEYS)
    _precision(config)
    if config.get("tf32", (bool, str)):
        config.put("model.tf32", config.get("tf32") is True, "tf32")


def _fsdp_option(fsdp: Section, name: str, kind: type, default: Any = None) -> tuple[Any, str]:
    """A value with its key, which had a prefix under FSDP 1."""
    key = name if fsdp.get(name) is not None else f"fsdp_{name}"
    return fsdp.get(key, kind, default), key


def _checkpointing(config: Section, fsdp: Section) -> None:
    is_on, key = _fsdp_option(fsdp, "activation_checkpointing", bool)
    if config.get("gradient_checkpointing", (bool, str)):
        config.put("model.gradient_checkpointing", True, "gradient_checkpointing")
    elif is_on:
        fsdp.put("model.gradient_checkpointing", True, key)


def _strategy(config: Section, fsdp: Section) -> None:
    sizes = _model_parallel_sizes(config)
    sharding, _ = _fsdp_option(fsdp, "sharding_strategy", str, "")
    flags = ["full_shard"] if config.get("fsdp") is True else config.get("fsdp") and config.names("fsdp")
    words = " ".join([*(flags or []), sharding]).lower()
    shards = config.get("dp_shard_size", int, 1)
    wants_fsdp = (words.strip() or config.get("fsdp_config") or shards > 1) and "no_shard" not in words
    asking = [key for key in _SHARDING_KEYS if config.get(key)]
    if not (sizes or wants_fsdp or config.get("deepspeed")):
        if config.get("ddp_find_unused_parameters", bool):
            config.put(f"{STRATEGY}.class_path", "lit_llm.DDP")
            config.put(f"{STRATEGY}.find_unused_parameters", True, "ddp_find_unused_parameters")
    elif config.conversion.value_of("model.tuning.quantize") and (sizes or config.get("deepspeed")):
        how = (
            "only FSDP can shard a quantised base, so each GPU holds all of it, under DDP. If that does not fit, "
            "set trainer.strategy: fsdp"
        )
        config.differs(how, *asking)
    elif sizes:
        config.put(f"{STRATEGY}.class_path", "lit_llm.ModelParallel", *asking)
        for name, size in sizes.items():
            config.put(f"{STRATEGY}.{name}", size)
        if config.get("deepspeed"):
            config.differs("model parallelism shards the weights by FSDP, and not by DeepSpeed", "deepspeed")
        _fsdp_memory(fsdp, words)
    elif config.get("deepspeed"):
        _deepspeed(config)
    else:
        config.put(f"{STRATEGY}.class_path", "lit_llm.FSDP", *asking)
        if shards > 1 and config.get("dp_replicate_size", int, 1) > 1:
            config.put(f"{STRATEGY}.shard_size", shards, *_DATA_PARALLEL_KEYS)
        elif "hybrid" in words:
            config.differs("all GPUs share one copy; to shard within nodes, set the strategy's shard_size", *asking)
        _fsdp_memory(fsdp, words)


def _fsdp_memory(fsdp: Section, words: str) -> None:
    offloads, key = _fsdp_option(fsdp, "offload_params", bool)
    if offloads or "offload" in words:
        fsdp.put(f"{STRATEGY}.cpu_offload", True, key)
    reshards, key = _fsdp_option(fsdp, "reshard_after_forward", bool, "shard_grad_op" not in words)
    if not reshards:
        fsdp.put(f"{STRATEGY}.reshard_after_forward", False, key)


def _deepspeed(config: Section) -> None:
    given = config.get("deepspeed", (str, dict))
    config.put(f"{STRATEGY}.class_path", "lit_llm.ZeRO", "deepspeed")
    if isinstance(given, dict) or os.path.isfile(given):  # noqa: PTH113 (`Path` raises on a long name)
        config.put(f"{STRATEGY}.config", given)
        return
    # Axolotl's own files say in their names what they hold.
    stage = re.search(r"zero_?([123])", given)
    config.put(f"{STRATEGY}.stage", int(stage[1]) if stage else 2)
    if "cpuoffload_all" in given:
        config.put(f"{STRATEGY}.offload_optimizer", True)
    if "cpuoffload" in given and stage and stage[1] == "3":
        config.put(f"{STRATEGY}.offload_parameters", True)
    config.differs(f"{given} is not here, so ZeRO's stage and offloading are guessed from that name", "deepspeed")


def _precision(config: Section) -> None:
    keys = ("bf16", "bfloat16", "fp16", "float16", "float32")
    bf16 = config.get("bf16", (bool, str), "auto")
    if bf16 not in ("auto", False) or config.get("bfloat16", bool):
        precision = "bf16-mixed"
    elif config.get("fp16", bool) or config.get("float16", bool):
        precision = "bf16-mixed" if is_sharded(config) else "16-mixed"
        if is_sharded(config):
            config.differs("a sharded model cannot train in fp16, so it trains in bf16", "fp16", "float16")
    elif not bf16 or config.get("float32", bool):
        precision = "32-true"
    else:
        config.skip("the precision suits the device by default", *keys)
        return
    config.put("trainer.precision", precision, *keys)
