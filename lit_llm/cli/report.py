"""What a run says: its plan at the start, each validation, and where its results are."""

import math
import shlex

import lightning as L
from rich.text import Text

from lit_llm import terminal
from lit_llm.callbacks.validation import results
from lit_llm.cli.run_folder import RunFolder
from lit_llm.objectives.base import PostTrainingModule
from lit_llm.terminal import abridged, counted

_EXAMPLES_TO_SAMPLE = 1000  # the saving by sharing is measured on the first steps that hold this many


class Report(L.Callback):
    def __init__(self, folder: RunFolder, resumed_at: int) -> None:
        self.folder, self.resumed_at = folder, resumed_at

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        assert isinstance(module, PostTrainingModule)
        if not trainer.is_global_zero:
            return
        resumed = f", resuming after step {self.resumed_at:,}" if self.resumed_at else ""
        _print_table(
            Model=_model(module),
            Rows=_rows(module),
            Tokens=_tokens(module),
            Steps=_steps(module),
            Device=_device(module),
            Folder=f"{self.folder.path}{resumed}",
        )
        if self.resumed_at >= module.total_steps:
            terminal.out.print("The run is complete already. To go on, raise trainer.max_steps or max_epochs.")

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.is_global_zero:
            figures = "  ".join(f"{name} {value:.4f}" for name, value in _headline(results(trainer, "val")).items())
            terminal.out.print(terminal.visible(f"step {trainer.global_step:,}  {figures}"), style="cyan")


def print_results(subject: str, figures: dict[str, float]) -> None:
    terminal.out.print(terminal.visible(subject), style="bold")
    width = max(map(len, figures))
    for name, value in figures.items():
        terminal.out.print(f"{name:<{width}}  {value:.6f}")


def print_ending(folder: RunFolder, has_validation: bool) -> None:
    def quoted(path: object) -> str:
        return shlex.quote(str(path))

    lines = {name: str(path) for name, path in (("Model", folder.model), ("Adapter", folder.adapter)) if path.exists()}
    if folder.model.exists():
        lines["Try it"] = f"lit-llm generate {quoted(folder.model)} 'Why is the sky blue?'"
    elif folder.last.exists():
        lines["Export"] = f"lit-llm export {quoted(folder.last)} my-model"
    if has_validation and folder.last.exists():
        lines["Score"] = f"lit-llm validate --ckpt_path {quoted(folder.last)}"
    if folder.tensorboard.exists():
        lines["Curves"] = f"tensorboard --logdir {quoted(folder.tensorboard)}"
    _print_table(**lines)


def _headline(figures: dict[str, float]) -> dict[str, float]:
    return {
        name: value for name, value in figures.items() if any(key in name for key in ("loss", "accuracy", "margin"))
    }


def _print_table(**lines: str) -> None:
    terminal.out.print()
    for label, text in lines.items():
        terminal.out.print(Text.assemble((f"{label:<9}", "bold"), terminal.visible(text)))
    terminal.out.print()


def _model(module: PostTrainingModule) -> str:
    weights = list(module.model.parameters())
    total, trained = sum(one.numel() for one in weights), sum(one.numel() for one in weights if one.requires_grad)
    share = "all" if trained == total else f"{abridged(trained)} ({trained / total:.1%})"
    method = f"{type(module).__name__.removesuffix('Module')}, {type(module.tuning).__name__}"
    return f"{module.origin.name}: {abridged(total)} parameters, {share} trainable ({method})"


def _rows(module: PostTrainingModule) -> str:
    prepared = module.data.prepared
    splits = ", ".join(f"{split.rows:,} {name}" for name, split in prepared.splits.items() if len(split))
    account = prepared.account
    lost = f"; {account.read - account.kept:,} dropped, {account.truncated:,} truncated"
    return splits + lost + (f"; template: {prepared.template.name}" if prepared.template else "")


def _tokens(module: PostTrainingModule) -> str:
    data = module.data
    train, steps = data.prepared.splits["train"], data.plan.epoch(0)
    totals = [sum(int(column[step].sum()) for step in steps) for column in (train.lengths, train.column("targets"))]
    text = f"{abridged(totals[0])} an epoch, {abridged(totals[1])} scored; no padding"
    splitter = data.splitter()
    if not splitter.packer.share:
        return f"{text}, no sharing"
    sample = steps[: int(min(math.ceil(_EXAMPLES_TO_SAMPLE / len(steps[0])), max(module.total_steps, 1)))]
    shared = alone = 0
    for step in sample:
        examples = [train[index] for index in step]
        alone += sum(len(splitter.packer.inputs(one)) for example in examples for one in example.sequences)
        shared += sum(len(splitter.packer.pack(run).input_ids) for rank in splitter.split(examples) for run in rank)
    return f"{text}, and sharing saves {'about ' if len(sample) < len(steps) else ''}{1 - shared / alone:.0%}"


def _steps(module: PostTrainingModule) -> str:
    plan, total, schedule = module.data.plan, module.total_steps, module.schedule
    size = f"up to {counted(plan.batch_tokens, 'token')}" if plan.batch_tokens else counted(plan.batch_size, "example")
    epochs = total / plan.steps_per_epoch
    length = f"{total:,} of {size} ({epochs:.3g} epoch{'' if epochs == 1 else 's'})"
    warmup = f" after {counted(schedule.warmup(total), 'warm-up step')}" if schedule.warmup(total) else ""
    rate = f"{module.optimizer_options.name} at {module.lr:g}, {schedule.name}{warmup}"
    return f"{length if math.isfinite(total) else f'each of {size}, until stopped'}; {rate}"


def _device(module: PostTrainingModule) -> str:
    trainer = module.trainer
    devices = (f"{trainer.world_size} x " if trainer.world_size > 1 else "") + module.device.type.upper()
    path = "fast" if module.takes_trees else "plain"
    tokens = module.data.splitter().micro_batch_tokens
    return f"{devices}, {trainer.precision}; {path} path, up to {tokens:,} tokens a pass"
