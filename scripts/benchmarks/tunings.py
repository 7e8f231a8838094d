"""Full, LoRA and Rotation side by side."""

from pathlib import Path

import lightning as L
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.commands import Bench, Run
from benchmarks.tables import section
from lit_llm import Rotation, RotationModule, SFTData
from lit_llm.model.quantized_tensor import QuantizedTensor

_ROTATION = "--model.tuning Rotation --model.tuning.max_active_params 30M --model.tuning.every_n_steps"
_TUNINGS = {"Full": "", "LoRA": "--model.tuning LoRA", "Rotation": f"{_ROTATION} 1"}
_RATES = {"Full": (5e-5, 2e-4), "LoRA": (5e-4, 2e-3), "Rotation": (2e-4, 6e-4)}


def _estimated(bench: Bench, arguments: str, run: Run) -> list[str]:
    estimate = bench.estimate_gb(arguments)
    return [f"{run.memory_gb:.2f}", f"{estimate:.2f} ({estimate / run.memory_gb - 1:+.0%})"]


def short_rows(bench: Bench) -> str:
    """Memory and speed of each tuning on short rows, over a cycle of rotation, and what `check` estimated."""
    data = f"--data.sources {bench.short_rows(40)} --data.global_batch_size 8 --data.shuffle false"
    rows = []
    for name, tuning in _TUNINGS.items():
        run = bench.fit(f"{data} {tuning}")
        rows.append([name, f"{run.tokens_per_second:,.0f}", *_estimated(bench, f"{data} {tuning}", run)])
    return section("rotation: 40 short rows in steps of 8", ["tuning", "tokens/s", "peak GB", "estimate"], rows, [])


def estimated_runs(bench: Bench) -> dict[str, str]:
    """The arguments of runs that differ in what takes their memory."""
    steps = "--data.global_batch_size 8 --trainer.max_steps 3 --data.shuffle false"
    short = f"--data.sources {bench.short_rows(24)} {steps}"
    usual = f"--data.sources {bench.file('usual', bench.rows[:24])} {steps}"
    pairs = f"--model DPOModule --data PreferenceData --data.sources sample:pairs {steps}"
    tunings = _TUNINGS | {"Rotation": f"{_TUNINGS['Rotation']} --trainer.max_steps 6"}  # a whole cycle
    return {
        **{f"short rows, {name}": f"{short} {tuning}" for name, tuning in tunings.items()},
        **{f"DPO, {name}": f"{pairs} {tunings[name]}" for name in ("Full", "LoRA")},
        **{f"Alpaca rows, {name}": f"{usual} {tuning}" for name, tuning in tunings.items()},
        "Alpaca rows, Full, checkpointing": f"{usual} --model.gradient_checkpointing true",
        "Alpaca rows, Full, bf16-mixed": f"{usual} --trainer.precision bf16-mixed",
    }


def memory_estimate(bench: Bench) -> str:
    """What `check` foretells for ten runs, and their measured peaks."""
    runs = estimated_runs(bench)
    rows = [[name, *_estimated(bench, arguments, bench.fit(arguments))] for name, arguments in runs.items()]
    return section("estimate: three steps of 8 rows, or a cycle of rotation", ["run", "peak GB", "estimate"], rows, [])


def quality(bench: Bench) -> str:
    """Validation loss, time and memory of each tuning at two rates, on 128 rows; with a plot."""
    files = bench.file("train", bench.rows[:128]), bench.file("validation", bench.rows[128:160])
    data = "--data.sources {} --data.val_sources {} --data.global_batch_size 8 --data.max_length 160".format(*files)
    data += " --validation.every_n_steps 8 --model.schedule.name constant"
    runs: dict[tuple[str, float], Run] = {}
    rows = []
    for name, tuning in _TUNINGS.items():
        for rate in _RATES[name]:
            arguments = f"{data} {tuning} --model.optimizer.lr {rate}"
            runs[name, rate] = run = bench.fit(f"{arguments} --validation.at_start {not runs}")
            rows.append([name, f"{rate:g}", f"{run.tokens_per_second:,.0f}", *_estimated(bench, arguments, run)])
    start = next(iter(runs.values())).curves["val/loss"][0]
    curves = {key: {0: start} | run.curves["val/loss"] for key, run in runs.items()}
    best = min(curve[16] for (name, _), curve in curves.items() if name == "Full")
    for row, curve in zip(rows, curves.values(), strict=True):
        row[2:2] = f"{curve[16]:.4f}", f"{(start - curve[16]) / (start - best):.0%}"
    _plot(curves, bench.plots / "tunings.svg")
    columns = ["tuning", "rate", "val/loss", "of Full's gain", "tokens/s", "peak GB", "estimate"]
    return section("quality: 16 steps of 8 rows", columns, rows, [f"Before training, val/loss is {start:.4f}."])


def _plot(curves: dict[tuple[str, float], dict[int, float]], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    axes = Figure(figsize=(6.4, 3.6), layout="constrained").add_subplot(xlabel="step", ylabel="val/loss")
    for (name, rate), curve in curves.items():
        style = {"color": f"C{list(_TUNINGS).index(name)}", "linestyle": "--" if rate == _RATES[name][0] else "-"}
        axes.plot(list(curve), list(curve.values()), marker="o", label=f"{name}, {rate:g}", **style)
    axes.legend(ncols=2)
    axes.figure.savefig(path, metadata={"Date": None})


class _Count(L.Callback):
    """Peak bytes of weights, gradients and optimizer state. Quantised weights have their masters on the CPU."""

    most = 0

    def on_before_optimizer_step(self, trainer: L.Trainer, module: L.LightningModule, optimizer: object) -> None:
        self._gradients = sum(one.grad.nbytes for one in module.parameters() if one.grad is not None)

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: object) -> None:
        parts = [
            (one.quantized.values, one.quantized.scales) if isinstance(one, QuantizedTensor) else (one,)
            for one in module.parameters()
        ]
        parts += [tuple(filter(torch.is_tensor, state.values())) for state in trainer.optimizers[0].state.values()]
        self.most = max(self.most, self._gradients + sum(one.nbytes for part in parts for one in part))


def device_bytes(bench: Bench) -> str:
    """Bytes a parameter on the device, for a model of Pythia-12B's proportions at a twentieth of its width."""
    sizes = {"num_hidden_layers": 36, "hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 1024}
    config = AutoConfig.for_model("gpt_neox", vocab_size=2560, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(bench.model).train_new_from_iterator(map(str, bench.rows[:200]), 2560)
    rows = []
    for quantize, optimizer in ((False, "adamw"), (True, "adamw"), (True, "adamw_8bit")):
        model, count = AutoModelForCausalLM.from_config(config), _Count()
        total = model.num_parameters()
        tuning = Rotation(total // 10, every_n_steps=1, quantize_inactive=quantize)
        module = RotationModule(model, tokenizer=tokenizer, tuning=tuning, optimizer={"name": optimizer})
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = L.Trainer(accelerator="cpu", max_steps=12, callbacks=[count], **quiet)
        trainer.fit(module, datamodule=SFTData(bench.short_rows(12), global_batch_size=1))
        rows.append(["int8" if quantize else "fp32", optimizer, f"{count.most / total:.2f}"])
    return section(
        "bytes: a tenth active, the most over a cycle", ["inactive", "optimizer", "bytes a parameter"], rows, []
    )
