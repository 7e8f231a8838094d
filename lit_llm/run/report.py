"""What a run says: its plan at the start, each validation, and where its results are."""

import math
import shlex
import shutil

import lightning as L
import torch
from rich.text import Text
from torch import nn

from lit_llm import terminal
from lit_llm.callbacks.module_view import ModuleView, view_of
from lit_llm.callbacks.validation import results
from lit_llm.data.plan import Plan
from lit_llm.data.prepared import Prepared
from lit_llm.forecast.memory import gigabytes
from lit_llm.model.towers import SetAside, weights_aside
from lit_llm.module_settings import ModuleSettings
from lit_llm.run_folder import RunFolder
from lit_llm.strategies.names import backend_of
from lit_llm.terminal import abridged, counted
from lit_llm.trainer_settings import TrainerSettings
from lit_llm.training.memory import memory_estimate
from lit_llm.tuning.active import ActiveSet
from lit_llm.tuning.parameter_counts import ParameterCounts

_EXAMPLES_TO_SAMPLE = 1000  # the saving by sharing is measured on the first steps that hold this many
_LABEL_WIDTH = 9
_FUSINGS = {None: None, "cpu": "our CPU kernels", "liger": "Liger", "compiled": "compiled"}


class Report(L.Callback):
    def __init__(self, folder: RunFolder, resumed_at: int) -> None:
        self.folder = folder
        self.resumed_at = resumed_at

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        module = view_of(pl_module)
        if not trainer.is_global_zero:
            return
        resumed = f", resuming after step {self.resumed_at:,}" if self.resumed_at else ""
        print_table(
            Model=model_line(module.settings, module.policy.counts),
            **tuning_lines(module.policy.summary, module.policy.model),
            **frozen_lines(module.settings),
            Rows=rows_line(module.data.prepared),
            Tokens=tokens_line(module.data.prepared, module.data.plan) + _sharing(module),
            Steps=steps_line(module.settings, module.data.plan, module.total_steps, module.follows_schedule),
            **turns_line(module.policy.active, module.total_steps),
            Device=_device(trainer, module),
            Folder=f"{self.folder.path}{resumed}",
        )
        if torch.backends.mps.is_available() and trainer.strategy.root_device.type == "cpu":
            terminal.note("This Mac's GPU is untested, and is used only with trainer.accelerator: mps")
        if self.resumed_at and self.resumed_at >= module.total_steps:
            terminal.out.print("The run is complete already. To go on, raise trainer.max_steps or max_epochs.")
        elif trainer.checkpoint_callback and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._warn_of_full_disk(trainer, module)

    def _warn_of_full_disk(self, trainer: L.Trainer, module: ModuleView) -> None:
        backend = backend_of(trainer.strategy)
        longest = module.data.prepared.largest("longest")
        estimate = memory_estimate(module.settings, TrainerSettings.of(trainer), backend, longest, module.policy.counts)
        needed = estimate.checkpoint_bytes()
        free = shutil.disk_usage(self.folder.path).free
        if needed > free:
            terminal.warn(f"a checkpoint takes {gigabytes(needed)}, and the disk has only {gigabytes(free)} free")

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.is_global_zero:
            figures = "  ".join(f"{name} {value:.4f}" for name, value in _headline(results(trainer, "val")).items())
            terminal.out.print(terminal.visible(f"step {trainer.global_step:,}  {figures}"), style="cyan")


def print_results(subject: str, figures: dict[str, float]) -> None:
    terminal.out.print(terminal.visible(subject), style="bold")
    width = max(map(len, figures))
    for name, value in figures.items():
        terminal.out.print(f"{name:<{width}}  {value:.6f}")


def print_ending(folder: RunFolder, has_model: bool, has_validation: bool) -> None:
    def quoted(path: object) -> str:
        return shlex.quote(str(path))

    if folder.model.exists() and not has_model:
        terminal.warn(f"{folder.model} is from an earlier start, and was not written again, as export.model is false")
    lines = {"Model": str(folder.model)} if has_model else {}
    if folder.adapter.exists():
        lines["Adapter"] = str(folder.adapter)
    if has_model:
        lines["Try it"] = f"lit-llm generate {quoted(folder.model)} 'Why is the sky blue?'"
    elif folder.last.exists():
        lines["Export"] = f"lit-llm export {quoted(folder.last)} my-model"
    if has_validation and folder.last.exists():
        lines["Score"] = f"lit-llm validate --ckpt_path {quoted(folder.last)}"
    if has_validation and (folder.model.exists() or folder.adapter.exists()):
        lines["Judge"] = f"lit-llm evaluate {quoted(folder.path)}"
    if folder.tensorboard.exists():
        lines["Curves"] = f"tensorboard --logdir {quoted(folder.tensorboard)}"
    print_table(**lines)


def _headline(figures: dict[str, float]) -> dict[str, float]:
    """All but the figures of a pair's two sides, and of the experts."""
    details = ("_chosen", "_rejected", "_load")
    return {name: value for name, value in figures.items() if "loss" in name or not name.endswith(details)}


def print_table(**lines: str) -> None:
    terminal.out.print()
    for label, text in lines.items():
        terminal.out.print(Text.assemble((f"{label:<{_LABEL_WIDTH}}", "bold"), terminal.visible(text)))
    terminal.out.print()


def model_line(settings: ModuleSettings, counts: ParameterCounts) -> str:
    total = counts.total
    trained = counts.trained
    share = "all" if trained == total else f"{abridged(trained)} ({trained / total:.1%})"
    at_once = f", up to {abridged(counts.active)} at a time" if counts.active < trained else ""
    method = f"{settings.objective}, {type(settings.tuning).__name__}"
    name = " + ".join([settings.source.name, *settings.source.adapter_folders])
    return f"{name}: {abridged(total)} parameters, {share} trainable{at_once} ({method})"


def tuning_lines(summary: str | None, model: nn.Module) -> dict[str, str]:
    """What the tuning has chosen to train, and the parts that text never reaches."""
    lines = {"Adapted": summary} if summary else {}
    towers = [name.rpartition(".")[2] for name, part in model.named_modules() if isinstance(part, SetAside)]
    if towers:
        names = ", ".join(dict.fromkeys("cross-attention layers" if name.isdecimal() else name for name in towers))
        size = abridged(sum(weight.numel() for weight in weights_aside(model)))
        lines["Frozen"] = f"{names}: {size} more parameters that text never reaches, kept on the CPU for the export"
    return lines


def frozen_lines(settings: ModuleSettings) -> dict[str, str]:
    """A line for each role that a frozen model has, such as "Teacher"."""
    by_label: dict[str, list[str]] = {}
    for frozen in settings.frozen_models:
        counts = frozen.counts
        bits = f", its layers in {counts.bits} bits" if counts.quantized else ""
        label = frozen.role.capitalize() if len(frozen.role) < _LABEL_WIDTH else "Beside"
        by_label.setdefault(label, []).append(
            f"{frozen.source.name}: {abridged(counts.total)} parameters, frozen{bits}"
        )
    return {label: "; ".join(models) for label, models in by_label.items()}


def rows_line(prepared: Prepared) -> str:
    splits = ", ".join(f"{split.rows:,} {name}" for name, split in prepared.splits.items() if len(split))
    counts = prepared.row_counts
    lost = f"; {counts.read - counts.kept:,} dropped, {counts.truncated:,} truncated"
    if prepared.has_labels and prepared.splits["train"]:
        good, bad = prepared.splits["train"].label_counts()
        splits += f"; {good:,} good and {bad:,} bad an epoch"
    return splits + lost + (f"; template: {prepared.template.name}" if prepared.template else "")


def tokens_line(prepared: Prepared, plan: Plan) -> str:
    train = prepared.splits["train"]
    examples = plan.epoch(0).examples
    tokens = int(train.lengths[examples].sum())
    targets = int(train.column("targets")[examples].sum())
    return f"{abridged(tokens)} an epoch, {abridged(targets)} target tokens; no padding"


def _sharing(module: ModuleView) -> str:
    train = module.data.prepared.splits["train"]
    steps = module.data.plan.epoch(0)
    splitter = module.data.splitter()
    if not splitter.packer.share:
        return ", no sharing"
    sample = steps[: int(min(math.ceil(_EXAMPLES_TO_SAMPLE / len(steps[0])), max(module.total_steps, 1)))]
    shared = alone = 0
    for step in sample:
        examples = [train[index] for index in step]
        alone += sum(len(splitter.packer.inputs(one)) for example in examples for one in example.sequences)
        shared += sum(len(splitter.packer.pack(run).input_ids) for rank in splitter.split(examples) for run in rank)
    return f", and sharing saves {'about ' if len(sample) < len(steps) else ''}{1 - shared / alone:.0%}"


def steps_line(settings: ModuleSettings, plan: Plan, total: float, follows_schedule: bool = True) -> str:
    schedule = settings.schedule
    size = f"up to {counted(plan.batch_tokens, 'token')}" if plan.batch_tokens else counted(plan.batch_size, "example")
    epochs = total / plan.steps_per_epoch
    length = f"{total:,}, each of {size} ({epochs:.3g} epoch{'' if epochs == 1 else 's'})"
    warmup = f" after {counted(schedule.warmup(total), 'warm-up step')}" if schedule.warmup(total) else ""
    rate = f"{settings.optimizer.name} at {settings.lr:g}, {schedule.name}{warmup}"
    if not follows_schedule:
        rate = "the module's own optimizer"
    return f"{length if math.isfinite(total) else f'each of {size}, until stopped'}; {rate}"


def turns_line(active_set: ActiveSet, total: float) -> dict[str, str]:
    summary = active_set.summary(total)
    return {"Turns": summary} if summary else {}


def _device(trainer: L.Trainer, module: ModuleView) -> str:
    backend = backend_of(trainer.strategy)
    devices = backend.device.type.upper()
    if trainer.world_size > 1:
        devices = f"{trainer.world_size} x {devices}, {backend.name}"
    forward = module.policy_forward
    kernels = [{"varlen": "flash"}.get(forward.kernel or "", forward.kernel), _FUSINGS[forward.fusing]]
    named = ", ".join(filter(None, kernels))
    path = ("fast path" if forward.supports_trees else "plain path") + (f" ({named})" if named else "")
    tokens = module.data.splitter().micro_batch_tokens
    return f"{devices}, {trainer.precision}; {path}, micro-batches of {tokens:,} tokens"
