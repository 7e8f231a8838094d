"""Runs a recipe on random weights of its model's shape: `python -m gpu_suite.recipe NAME DEVICE ANSWER`.

On a CPU, which is for rehearsals, the model is a miniature SmolLM3 whatever the recipe.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import shapes
import torch
import transformers
import yaml
from benchmarks.jobs import ROOT, Figures, write_json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from gpu_suite.model import write_model
from gpu_suite.workloads import RECIPES
from lit_llm.cli.main import main

STEPS = 6
TIMED_STEPS = 3  # the last ones
MULTIMODAL_CLASSES = {"qwen3_5": "Qwen3_5ForConditionalGeneration", "gemma4": "Gemma4ForConditionalGeneration"}


def write_weights(folder: Path) -> None:
    """For the config in `folder`, in bf16. They are drawn on the GPU, which a CPU would take minutes over."""
    config = transformers.AutoConfig.from_pretrained(folder)
    name = (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MULTIMODAL_CLASSES)[config.model_type]
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = getattr(transformers, name)(config)
    torch.set_default_dtype(torch.float32)
    model.save_pretrained(folder, max_shard_size="4GB")
    del model
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def write_training_config(name: str, folder: Path) -> Path:
    """The recipe without what it writes, and without its settings for the real model's chat template."""
    config = yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())
    for group in ("checkpoint", "export", "tracking"):
        config.pop(group, None)
    config["data"]["init_args"].pop("chat_template_kwargs", None)
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def measure(name: str, device: str, folder: Path) -> Figures:
    shapes.write_shapes(folder)
    model = folder / RECIPES[name]
    settings = {
        "config": write_training_config(name, folder),
        "model.pretrained": model,
        "model.tokenizer": folder / "tokenizer",
        "data.sources": folder / "rows.jsonl",
        "data.holdout": 2,
        "data.test_holdout": 0,
        "export.model": "false",
        "trainer.accelerator": device,
        "trainer.max_steps": STEPS,
        "trainer.log_every_n_steps": 1,
        "trainer.enable_checkpointing": "false",
        "trainer.default_root_dir": folder / "run",
    }
    if device == "cuda":
        write_weights(model)
    else:
        write_model(model, "miniature")
        settings |= {"data.global_batch_size": 1}
    if main(["fit", *(f"--{key}={value}" for key, value in settings.items())]):
        sys.exit(1)
    return figures_of(folder / "run")


def figures_of(run_folder: Path) -> Figures:
    events = EventAccumulator(str(run_folder / "tensorboard")).Reload()
    curves = {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return {
        "tokens_per_second": statistics.mean(curves["perf/tokens_per_second"][-TIMED_STEPS:]),
        "mfu": statistics.mean(curves["perf/mfu"][-TIMED_STEPS:]) if "perf/mfu" in curves else None,
        "memory_gb": curves["perf/peak_memory_gb"][-1],
        "reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
        "losses": curves["train/loss"],
    }


if __name__ == "__main__":
    recipe, device, answer = sys.argv[1:]
    with tempfile.TemporaryDirectory(dir=Path(answer).parent) as scratch:
        write_json(Path(answer), measure(recipe, device, Path(scratch)))
