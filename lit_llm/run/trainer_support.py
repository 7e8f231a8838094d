"""What becomes of each argument of Lightning's Trainer. A test walks its signature against these tables."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_llm import terminal
from lit_llm.errors import UserError, first_line, require
from lit_llm.storage import require_local

HONOURED = {
    *("accelerator", "strategy", "devices", "num_nodes", "precision", "plugins", "sync_batchnorm"),
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "fast_dev_run", "overfit_batches"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches"),
    *("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"),
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("logger", "log_every_n_steps", "enable_autolog_hparams", "enable_progress_bar", "enable_model_summary"),
    *("callbacks", "enable_checkpointing", "default_root_dir"),
    *("deterministic", "benchmark", "profiler", "detect_anomaly"),
}
# Another value than the default changes nothing and harms nothing. It gets a note with the reason.
WITHOUT_EFFECT = {
    "limit_predict_batches": "no command runs Lightning's predict loop",
    "inference_mode": "evaluation always runs under no_grad",
    "use_distributed_sampler": "each step is always divided among the ranks, with no sampler",
    "reload_dataloaders_every_n_epochs": "the rows are read once, and each epoch has its own order anyway",
}
REFUSED = {
    "barebones": "it turns off the metrics that validation, checkpoints and the model card need",
    "model_registry": "checkpoints are not uploaded; to publish the result, set export.hub_repo",
}
_LEAST = {
    "num_nodes": 1,
    "accumulate_grad_batches": 1,
    "check_val_every_n_epoch": 1,
    "min_epochs": 0,
    "min_steps": 0,
    "log_every_n_steps": 0,
    "gradient_clip_val": 0,
    "reload_dataloaders_every_n_epochs": 0,
    "max_epochs": -1,
    "max_steps": -1,
    "num_sanity_val_steps": -1,
}


def check_arguments(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse values that Lightning would take and then ignore, or fail on later."""
    for name, least in _LEAST.items():
        value = arguments[name]
        require(value is None or value >= least, f"trainer.{name} must be {least} or more, not {value}")
    require(arguments["val_check_interval"] != 0, "trainer.val_check_interval must be above 0")
    require_local(arguments["default_root_dir"], "trainer.default_root_dir")
    _check_max_time(arguments["max_time"])

    # With no logger and no checkpoints, nothing reads the metrics.
    is_bare = arguments["logger"] is False and arguments["enable_checkpointing"] is False
    for name in defaults.keys() - HONOURED:
        if arguments[name] == defaults[name] or (name == "barebones" and is_bare):
            continue
        reason = REFUSED.get(name, "it is newer than this release of lit-llm")
        require(name in WITHOUT_EFFECT, f"trainer.{name} is not supported: {reason}")
        terminal.note(f"trainer.{name} has no effect: {WITHOUT_EFFECT[name]}")


def _check_max_time(given: Any) -> None:
    try:
        seconds = Timer(given).time_remaining()
    except (MisconfigurationException, TypeError) as error:
        raise UserError(f"trainer.max_time: {first_line(error)}") from error
    require(seconds is None or seconds > 0, f"trainer.max_time is {given}, so the run would take no step")
