"""The optimizer, the schedule, the run's length, and what it validates, saves and logs."""

import math
import re

from lit_llm.axolotl.conversion import Section
from lit_llm.axolotl.devices import is_sharded
from lit_llm.axolotl.keys import NO_EFFECT, WATCHING

_SAME_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), "adamw"),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_8bit"), "adamw_8bit"),
    **{name: name for name in ("sgd", "rmsprop", "adagrad")},
}
_NEAREST_OPTIMIZERS = {
    **dict.fromkeys(("paged_adamw_32bit", "optimi_adamw", "flash_adamw", "adamw_anyprecision"), "adamw"),
    **dict.fromkeys(("paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit"), "adamw_8bit"),
    **dict.fromkeys(("ao_adamw_8bit", "ao_adamw_4bit", "ao_adamw_fp8"), "adamw_8bit"),
    "adafactor": "adafactor",
}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_USUAL_WARMUP = 0.03
_USUAL_SAVE_STEPS = 500  # transformers' default
# For each tracker, its keys for the project and the run's name.
_TRACKERS = {
    "wandb": ("wandb_project", "wandb_name"),
    "trackio": ("trackio_project_name", "trackio_run_name"),
    "swanlab": ("swanlab_project", "swanlab_experiment_name"),
}


def translate_optimizer(config: Section) -> None:
    theirs = config.get("optimizer", str, "adamw_torch_fused")
    name = (_SAME_OPTIMIZERS | _NEAREST_OPTIMIZERS).get(theirs)
    if name is None:
        config.refuse(f"the optimizer {theirs}; model.optimizer.name takes a class's import path", "optimizer")
    elif name == "adamw_8bit" and is_sharded(config):
        name = "adamw"
        config.differs(f"adamw stands in for {theirs}, since 8-bit optimizers cannot be sharded", "optimizer")
    elif theirs in _NEAREST_OPTIMIZERS:
        ours = "PyTorch's Adafactor" if name == "adafactor" else name
        config.differs(f"{ours} is the nearest to {theirs}", "optimizer")
    config.put("model.optimizer.name", name, "optimizer")
    config.copy("learning_rate", float, "model.optimizer.lr")
    config.copy("weight_decay", float, "model.optimizer.weight_decay")
    if name not in ("adamw", "adamw_8bit"):
        config.skip(NO_EFFECT, "adam_beta1", "adam_beta2", "adam_epsilon")
    else:
        betas = [config.get("adam_beta1", float, 0.9), config.get("adam_beta2", float, 0.999)]
        if config.get("adam_beta1") is not None or config.get("adam_beta2") is not None:
            config.put("model.optimizer.betas", betas, "adam_beta1", "adam_beta2")
        config.copy("adam_epsilon", float, "model.optimizer.eps")
    if list(config.get("optim_args", (dict, str), "")) == ["bf16_stochastic_round"]:
        config.skip("the optimizer updates weights in fp32", "optim_args")
    config.copy("max_grad_norm", float, "trainer.gradient_clip_val")


def translate_schedule(config: Section) -> None:
    shape = config.get("lr_scheduler", str, "cosine")
    if shape not in _SCHEDULES:
        config.refuse(f"the schedule {shape}; use {', '.join(_SCHEDULES)}", "lr_scheduler")
    config.put("model.schedule.name", _SCHEDULES.get(shape), "lr_scheduler")
    keys = ("warmup_steps", "warmup_ratio")
    warmup = config.get("warmup_steps", (int, float))
    ratio = config.get("warmup_ratio", float)
    if shape == "constant":
        config.skip("Axolotl's constant schedule has no warm-up", *keys)
    elif warmup is not None:
        config.put("model.schedule.warmup_ratio" if 0 < warmup < 1 else "model.schedule.warmup_steps", warmup, *keys)
    elif ratio is not None:
        config.put("model.schedule.warmup_ratio", ratio, *keys)
    else:
        config.put("model.schedule.warmup_ratio", _USUAL_WARMUP, *keys)
        config.differs("the warm-up is Axolotl's default of 3% of the steps, without its limit of 100", "lr_scheduler")
    floor = config.get("cosine_min_lr_ratio", float, 0) * config.get("learning_rate", float, 0)
    if floor and shape == "cosine":
        config.put("model.schedule.min_lr", float(f"{floor:.12g}"), "cosine_min_lr_ratio")
    else:
        config.skip(NO_EFFECT, "cosine_min_lr_ratio")


def translate_length(config: Section) -> None:
    config.put("seed_everything", config.get("seed", int, 42), "seed")
    if config.get("max_steps", int, -1) > 0:
        config.put("trainer.max_steps", config.get("max_steps", int), "max_steps")
        config.skip("max_steps comes first", "num_epochs")
        return
    epochs = config.positive("num_epochs", float, 1)
    config.put("trainer.max_epochs", math.ceil(epochs), "num_epochs", "max_steps")
    if epochs % 1:
        config.put("trainer.limit_train_batches", round(epochs / math.ceil(epochs), 6), "num_epochs")
        config.differs("the epochs are rounded up, and each is cut short by the same share", "num_epochs")


def translate_validation(config: Section) -> None:
    best_keys = ("early_stopping_patience", "load_best_model_at_end")
    metric_keys = ("metric_for_best_model", "greater_is_better")
    if not (config.conversion.value_of("data.holdout") or config.conversion.value_of("data.val_sources")):
        config.skip("there are no validation rows", "eval_steps", "evals_per_epoch", *best_keys, *metric_keys)
        return
    _validation_interval(config)
    if config.get("early_stopping_patience", int):
        config.put("validation.patience", config.get("early_stopping_patience", int), "early_stopping_patience")
    if not any(map(config.get, best_keys)):
        config.skip(NO_EFFECT, *metric_keys)
        return
    config.put("export.checkpoint", "best", *best_keys, *metric_keys)
    metric = config.get("metric_for_best_model", str, "loss")
    if metric not in ("loss", "eval_loss") or config.get("greater_is_better", bool):
        config.refuse(f"choosing the best checkpoint by Axolotl's metric {metric}", *metric_keys)


def _validation_interval(config: Section) -> None:
    steps = _interval_in_steps(config, "eval_steps")
    if steps:
        config.put("validation.every_n_steps", steps, "eval_steps", "evals_per_epoch")
        return
    share_of_run = config.get("eval_steps", float)
    per_epoch = config.get("evals_per_epoch", float)
    if not (share_of_run or per_epoch):
        return
    share = share_of_run * config.get("num_epochs", float, 1) if share_of_run else 1 / per_epoch
    config.put("trainer.val_check_interval", min(round(share, 6), 1.0), "eval_steps", "evals_per_epoch")
    if share != 1:
        key = "eval_steps" if share_of_run else "evals_per_epoch"
        config.differs("the interval is a share of one epoch, rounded down to whole steps", key)


def _interval_in_steps(config: Section, key: str) -> int | None:
    """A value below 1 is a share of the run, whose steps are known only with `max_steps`."""
    interval = config.get(key, float, 0)
    if interval >= 1:
        return int(interval)
    steps = config.conversion.value_of("trainer.max_steps")
    return math.ceil(round(interval * steps, 6)) if interval > 0 and steps else None


def translate_saving(config: Section) -> None:
    config.copy("output_dir", str, "trainer.default_root_dir")
    if config.get("auto_resume_from_checkpoints", bool):
        config.put("ckpt_path", "last", "auto_resume_from_checkpoints")
    steps = _interval_in_steps(config, "save_steps")
    if steps:
        config.put("checkpoint.every_n_steps", steps, "save_steps", "saves_per_epoch")
    elif config.get("save_steps") or config.get("saves_per_epoch", float) or config.get("save_strategy") == "epoch":
        keys = ("save_steps", "saves_per_epoch", "save_strategy")
        config.put("checkpoint.every_n_steps", _USUAL_SAVE_STEPS, *keys)
        how = f"checkpoints go by steps: every {_USUAL_SAVE_STEPS}, and at the end. `lit-llm check` counts an epoch's"
        config.differs(how, *keys)
    if config.get("save_total_limit", int):
        config.put("checkpoint.keep", config.positive("save_total_limit"), "save_total_limit")
    repository = config.get("hub_model_id", str, "")
    if re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        config.put("export.hub_repo", repository, "hub_model_id")
    elif repository:
        config.differs("nothing is uploaded, since export.hub_repo is written as owner/name", "hub_model_id")


def translate_tracking(config: Section) -> None:
    config.copy("logging_steps", int, "trainer.log_every_n_steps")
    for tracker, (project, name) in _TRACKERS.items():
        mode = config.get(f"{tracker}_mode", str)
        if not config.get(f"use_{tracker}", bool, config.get(project)) or mode == "disabled":
            config.skip(WATCHING, f"use_{tracker}")
            continue
        config.put(f"tracking.{tracker}", True, f"use_{tracker}", project)
        config.copy(project, str, "tracking.project")
        config.copy(name, str, "tracking.name")
        if mode in ("offline", "local"):
            config.put("tracking.offline", True, f"{tracker}_mode")
    if config.conversion.value_of("tracking.trackio"):
        config.copy("trackio_space_id", str, "tracking.trackio_space")
    if config.conversion.value_of("tracking.wandb") and config.get("wandb_entity"):
        config.differs("set WANDB_ENTITY in the environment", "wandb_entity")
