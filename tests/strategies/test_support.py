import json
import sys
from pathlib import Path

import pytest
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_llm import DDP, FSDP, Full, LoRA, ModelParallel, OptimizerOptions, Rotation, UserError, ZeRO
from lit_llm.strategies import zero_config
from lit_llm.strategies.names import backend_of
from lit_llm.strategies.support import obstacle
from tests.running import CONFIGS, command

ROWS = {
    "SFT, DPO, ORPO and KTO, Full": (Full(), "adamw", "bf16-mixed"),
    "SFT, DPO, ORPO and KTO, LoRA": (LoRA(), "adamw", "bf16-mixed"),
    "distillation, with any teacher": (Full(), "adamw", "bf16-mixed", False, True),
    "LoRA on a quantised base": (LoRA(quantize="int4"), "adamw", "bf16-mixed"),
    "Rotation": (Rotation(), "adamw", "bf16-mixed"),
    "`adamw_8bit`": (Full(), "adamw_8bit", "bf16-mixed"),
    "optimizers that need unsharded matrices, such as Adafactor": (Full(), "adafactor", "bf16-mixed"),
    "`16-mixed`": (Full(), "adamw", "16-mixed"),
    "`model.compile`, unquantised": (Full(), "adamw", "bf16-mixed", True),
}


def test_the_docs_table_is_what_the_code_allows():
    section = (CONFIGS.parent / "docs/scaling.md").read_text().split("## What works where")[1].split("\n## ")[0]
    (_, *strategies), _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")
    )

    backends = [backend_of(one) for one in (DDP(), FSDP(), ZeRO(2), ZeRO(3), ModelParallel())]

    allowed = {name: ["no" if obstacle(one, *run) else "yes" for one in backends] for name, run in ROWS.items()}
    assert {name: cells for name, *cells in rows} == allowed
    assert strategies == [backend.name for backend in backends]


def test_lightning_s_own_sharding_is_refused_with_ours_named():
    with pytest.raises(UserError, match=r"use lit_llm.FSDP\(\)"):
        backend_of(ModelParallelStrategy())


@pytest.mark.parametrize(
    ("package", "arguments", "extra"),
    [
        ("deepspeed", f"--config {CONFIGS}/strategies/zero2.yaml", "deepspeed"),
        ("deepspeed", "--trainer.strategy deepspeed_stage_2", "deepspeed"),
        ("ray", "--ray.num_workers 2", "ray"),
        ("bitsandbytes", "--model.optimizer.name adamw_8bit", "quantize"),
    ],
)
def test_a_missing_extra_gets_its_install_command(package, arguments, extra, llama, rows, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)

    assert command(f"fit --model.pretrained {llama} --data.sources chats.jsonl {arguments}") == 1
    assert f"pip install -e '.[{extra}]'" in capsys.readouterr().err


RUN = zero_config.RunFacts("bf16-mixed", 0.5, OptimizerOptions(betas=(0.9, 0.95)), lr=1e-4, width=10)
AUTO = {
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "sub_group_size": 7,
    },
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.95], "eps": 1e-8}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
}


def test_auto_values_are_filled_in_and_the_user_s_own_kept():
    config = zero_config.completed(AUTO, RUN, "ds.json")

    assert "auto" not in json.dumps(list(config.values()))
    assert (config["gradient_clipping"], config["bf16"]["enabled"], config["fp16"]["enabled"]) == (0.5, True, False)
    assert config["zero_optimization"].items() >= {"reduce_bucket_size": 100, "sub_group_size": 7}.items()


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ({"gradient_clipping": 1.0}, "gradient_clipping is 1.0, but trainer.gradient_clip_val makes it 0.5"),
        ({"bf16": {"enabled": False}}, "bf16.enabled is false, but trainer.precision bf16-mixed makes it true"),
        ({"train_batch_size": 64}, "train_batch_size is 64"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type is Lamb"),
        ({"optimizer": {"params": {"lr": 0.1}}}, "optimizer.params.lr is 0.1, but model.optimizer has 0.0001"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, "scheduler sets warmup_num_steps"),
    ],
)
def test_a_conflict_with_the_run_is_named(written, named):
    with pytest.raises(UserError, match=f"ds.json conflicts with the run: {named}"):
        zero_config.completed(AUTO | written, RUN, "ds.json")


def test_a_file_s_stage_must_be_the_overlay_s(llama, rows, capsys):
    Path("ds.json").write_text(json.dumps(AUTO))
    strategy = f"--config {CONFIGS}/strategies/zero2.yaml --trainer.strategy.config ds.json"

    assert command(f"fit --model.pretrained {llama} --data.sources chats.jsonl {strategy}") == 1
    assert "ds.json has stage 3, but the strategy's is 2" in capsys.readouterr().err
