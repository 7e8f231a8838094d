"""DeepSpeed files with the settings that Axolotl's and LLaMA-Factory's have."""

import json
from pathlib import Path

import pytest

from tests.ranks import on_ranks
from tests.running import assert_same_folders, rarely
from tests.strategies.runs import alone, line

AUTO = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")
AUTO |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 32}}
OFFLOADED = {"device": "cpu", "pin_memory": True}
UNPREFIXED = {"stage": 3, "overlap_comm": True, "sub_group_size": 0, "max_live_parameters": 0, "max_reuse_distance": 0}
UNPREFIXED |= {"prefetch_bucket_size": "auto", "gather_16bit_weights_on_model_save": True}
FILES = {
    "unprefixed": {"zero_optimization": UNPREFIXED},
    "offloaded": {"zero_optimization": UNPREFIXED | {"offload_optimizer": OFFLOADED, "offload_param": OFFLOADED}},
    "round robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "floats": {"zero_optimization": {"stage": 3, "sub_group_size": 1e9, "stage3_max_live_parameters": 1e9}},
    "stage 0": {"zero_optimization": {"stage": 0, "reduce_bucket_size": 5e4, "round_robin_gradients": True}},
    "compiled": {
        "compile": {"disable": False, "backend": "inductor"},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "overlap_comm": True},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_type": "linear", "total_num_steps": "auto"}},
    },
}


def strategy(config):
    Path("ds.json").write_text(json.dumps(AUTO | config))
    return "--trainer.strategy lit_llm.ZeRO --trainer.strategy.config ds.json"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name in ("unprefixed", "round robin") else rarely(name) for name in FILES])
def test_it_gives_one_process_s_run_also_through_a_resume(name, llama, rows):
    arguments = f"{line(llama)} {strategy(FILES[name])} --trainer.default_root_dir run --ckpt_path last"

    on_ranks(2, f"{arguments} --trainer.max_epochs 1")
    on_ranks(2, f"{arguments} --trainer.max_epochs 2")

    assert_same_folders("run", alone(f"{line(llama)} --trainer.max_epochs 2"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"zero_optimization": {"stage": 3, "overlap": True}}, "DeepSpeed refuses ds.json: overlap"),
        ({"tensor_parallel": {"autotp_size": 2}}, "use the strategy ModelParallel"),
    ],
)
def test_check_refuses_what_cannot_work(config, named, llama, rows, check):
    found = check(f"{line(llama).removeprefix('fit')} {strategy(config)} --trainer.devices 2")

    assert named in found["problems"][0]
