"""Full, LoRA and Rotation side by side."""

import lightning as L
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.commands import Bench, Run
from benchmarks.tables import section
from lit_llm import Rotation, RotationModule, SFTData
from lit_llm.model.quantized_tensor import QuantizedTensor

_ROTATION = "--model.tuning Rotation --model.tuning.max_active_params 30M"
_TUNINGS = {"Full": "", "LoRA": "--model.tuning LoRA", "Rotation": f"{_ROTATION} --model.tuning.every_n_steps 1"}


def _estimated(bench: Bench, arguments: str, run: Run) -> list[str]:
    estimate = bench.estimate_gb(arguments)
    return [f"{run.memory_gb:.2f}", f"{estimate:.2f} ({estimate / run.memory_gb - 1:+.0%})"]


def short_rows(bench: Bench) -> str:
    """Memory and speed of each tuning on short rows, over a cycle of rotation, and what `check` estimated."""
    data = f"--data.sources {bench.short_rows(40)} --data.global_batch_size 8 --data.shuffle false"
    rows = []
    for name, tuning in (_TUNINGS | {"Rotation, default turns": _ROTATION}).items():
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


class _Count(L.Callback):
    """Peak bytes of weights, gradients and optimizer state. Quantised weights have their masters on the CPU."""

    most = 0

    def on_before_optimizer_step(self, trainer: L.Trainer, module: L.LightningModule, optimizer: object) -> None:
        self._gradients = sum(one.grad.nbytes for one in module.parameters() if one.grad is not None)

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: object) -> None:
        # An active slice of the embeddings has memory of its own only if they are quantised.
        owner = module if module.tuning.quantizes else module.model
        parts = [
            (one.quantized.values, one.quantized.scales) if isinstance(one, QuantizedTensor) else (one,)
            for one in owner.parameters()
        ]
        parts += [tuple(filter(torch.is_tensor, state.values())) for state in trainer.optimizers[0].state.values()]
        self.most = max(self.most, self._gradients + sum(one.nbytes for part in parts for one in part))


def device_bytes(bench: Bench) -> str:
    """Bytes a parameter on the device, for --model and for Pythia-12B's proportions at a twentieth of its width."""
    sizes = {"num_hidden_layers": 36, "hidden_size": 256, "num_attention_heads": 2, "intermediate_size": 1024}
    config = AutoConfig.for_model("gpt_neox", vocab_size=2560, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(bench.model).train_new_from_iterator(map(str, bench.rows[:200]), 2560)
    rows = []
    for quantize, optimizer in ((False, "adamw"), (True, "adamw"), (True, "adamw_8bit")):
        model = AutoModelForCausalLM.from_config(config)
        tuning = Rotation(model.num_parameters() // 8, quantize_inactive=quantize)
        module = RotationModule(model, tokenizer=tokenizer, tuning=tuning, optimizer={"name": optimizer})
        rows.append(["as Pythia-12B", "int8" if quantize else "fp32", optimizer, _bytes_a_parameter(bench, module)])
    module = RotationModule(bench.model, tuning=Rotation(quantize_inactive=True))
    rows.append([bench.model, "int8", "adamw", _bytes_a_parameter(bench, module)])
    columns = ["model", "inactive", "optimizer", "bytes a parameter"]
    return section("bytes: an eighth active, the most over a cycle", columns, rows, [])


def _bytes_a_parameter(bench: Bench, module: RotationModule) -> str:
    count = _Count()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", max_steps=12, callbacks=[count], **quiet)
    trainer.fit(module, datamodule=SFTData(bench.short_rows(12), global_batch_size=1))
    return f"{count.most / module.policy.counts.total:.2f}"
