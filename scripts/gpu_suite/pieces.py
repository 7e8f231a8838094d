"""The pieces, in order of value."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.jobs import ALPHA, BEST, COMPILED, DEFAULTS, OURS, PLAIN, PURE_BF16, RANK, Job, write_json

from gpu_suite.runner import FIGURES, Runner
from gpu_suite.workloads import RECIPES, STEPS, WORKLOADS


@dataclass(frozen=True)
class Piece:
    title: str
    seconds: int  # the time limit, with the writing of the model
    run: Callable[[Runner], None]
    needs_gpu: bool = True


def race(workload: str, *contestants: str) -> Callable[[Runner], None]:
    return lambda runner: runner.race(workload, *contestants)


def gpu_tests(runner: Runner) -> None:
    keywords = runner.options.keywords
    folder = runner.new_folder()
    runner.measure(f"tests/{keywords or 'all'}", ["gpu_suite.tests", folder / FIGURES, keywords], folder)


def rates(runner: Runner) -> None:
    folder = runner.new_folder()
    runner.measure("rates", ["gpu_suite.rates", runner.options.device, folder / FIGURES], folder)


def shared_prompt(runner: Runner) -> None:
    runner.race("shared-prompt-256", OURS)
    runner.race("shared-prompt", OURS, BEST)


def fit_command(runner: Runner) -> None:
    """It saves no checkpoint, which would take 37 GB of disk."""
    folder = runner.new_folder()
    config = write_config(WORKLOADS["sft"].job(runner.model(), folder, runner.options.rehearse), folder)
    run_folder = folder / "run"
    settings = [
        f"--trainer.default_root_dir={run_folder}",
        "--trainer.enable_checkpointing=false",
        f"--profile.steps={STEPS}",
    ]
    runner.measure("fit", ["lit_llm", "fit", "--config", config, *settings], folder)
    for summary in run_folder.glob("profile/*.txt"):
        shutil.copy(summary, runner.options.output / "profile.txt")


def recipes(runner: Runner) -> None:
    for name in RECIPES:
        if runner.options.keywords in name:
            folder = runner.new_folder()
            arguments = ["gpu_suite.recipe", name, runner.options.device, folder / FIGURES]
            runner.measure(f"recipes/{name}", arguments, folder)


def forecasts(runner: Runner) -> None:
    model = runner.model(weights=False)
    gpu = runner.options.gpu
    for name, workload in WORKLOADS.items():
        folder = runner.new_folder()
        config = write_config(workload.job(model, folder, runner.options.rehearse), folder)
        check = ["lit_llm", "check", "--config", config, "--gpu", gpu, "--json"]
        runner.measure(f"forecast/{name}/{gpu}", check, folder, printed=True)


def write_config(job: Job, folder: Path) -> Path:
    """For the command line, the run that benchmarks/with_lit_llm.py makes of `job`."""
    lora = {"class_path": "LoRA", "init_args": {"r": RANK, "alpha": ALPHA}}
    model = {
        "pretrained": job.model,
        "tuning": lora if job.lora else "Full",
        "optimizer": {"lr": job.lr},
        "schedule": {"name": "constant"},
    }
    data = {"sources": job.rows, "global_batch_size": job.step_size, "shuffle": False, "max_length": job.max_length}
    config = {
        "model": {"class_path": "DPOModule" if job.task == "dpo" else "SFTModule", "init_args": model},
        "data": {"class_path": "PreferenceData" if job.task == "dpo" else "SFTData", "init_args": data},
        "trainer": {"devices": 1, "precision": "bf16-mixed", "max_epochs": 1, "gradient_clip_val": 1.0},
    }
    path = folder / "config.json"
    write_json(path, config)
    return path


PIECES = {
    "sft": Piece("all weights, against TRL's best", 420, race("sft", OURS, BEST)),
    "rates": Piece("the GPU's rates of matmuls, attention and copying", 60, rates),
    "tests": Piece("the tests marked gpu", 300, gpu_tests),
    "shared-prompt": Piece("many rows behind one long prompt, against TRL's best", 420, shared_prompt),
    "fit": Piece("the fit command on sft's rows, with a profile and an export", 240, fit_command),
    "lora": Piece("LoRA, against TRL's best", 300, race("lora", OURS, BEST)),
    "chat": Piece("100-turn chats", 150, race("chat", OURS)),
    "dpo": Piece("LoRA DPO, against TRL's best", 360, race("dpo", OURS, BEST)),
    "recipes": Piece("the recipes for one GPU, at their models' real sizes", 450, recipes),
    "variants": Piece("sft with kernels: plain, and with compile", 360, race("sft", PLAIN, COMPILED)),
    "trl-variants": Piece("sft with TRL's defaults, and its best in pure bf16", 360, race("sft", DEFAULTS, PURE_BF16)),
    "forecast": Piece("lit-llm check for each workload; needs no GPU", 450, forecasts, needs_gpu=False),
}
