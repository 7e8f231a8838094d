"""Adapters against vLLM's loader.

`restated` is what vllm/lora/{peft_helper,utils,lora_model}.py accept in version 0.36. With `VLLM_SOURCE` set to the
`vllm` folder of an unpacked wheel, the same tests also run those files' own functions. vLLM need not be installed.
"""

import ast
import json
import math
import os
import re
import shlex
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lit_llm import LoRA, SFTData, SFTModule
from tests import families, tiny
from tests.adapters import random_adapter
from tests.running import fit, rarely

LINEARS = {f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")}
LINEARS |= {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"}  # Qwen3.5's gated delta net
pytestmark = pytest.mark.usefixtures("rows")


def restated(config, keys, max_rank):
    """The scaling of each adapted module, or a ValueError."""
    options = ("modules_to_save", "use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication")
    ranks = [config["r"], *config["rank_pattern"].values()]
    if any(config[option] for option in options) or config["bias"] != "none" or max(ranks) > max_rank:
        raise ValueError("the config")
    scalings = {}
    for key in keys:
        found = re.fullmatch(r"base_model\.model\.(.*)\.(lora_[AB]\.weight|lora_embedding_[AB])", key)
        if not found:
            raise ValueError(key)
        name = re.sub(r"experts$", "experts.down_proj", found[1]).replace("experts.base_layer", "experts.gate_up_proj")
        rank, alpha = (
            next((value for pattern, value in config[by].items() if re.match(rf"(.*\.)?({pattern})$", name)), usual)
            for by, usual in (("rank_pattern", config["r"]), ("alpha_pattern", config["lora_alpha"]))
        )
        scalings[found[1]] = alpha / (math.sqrt(rank) if config["use_rslora"] else rank)
    return scalings


def from_source(config, keys, max_rank):
    folder = Path(os.environ["VLLM_SOURCE"], "lora")
    module = ModuleType("peft_helper")
    stand_ins = dict.fromkeys(["vllm", "vllm.config", "vllm.config.lora", "vllm.logger"], mock.Mock())
    with mock.patch.dict("sys.modules", stand_ins | {"peft_helper": module}):
        exec((folder / "peft_helper.py").read_text(), vars(module))
    utils = ast.parse((folder / "utils.py").read_text())
    (parser,) = (node for node in utils.body if getattr(node, "name", None) == "parse_fine_tuned_lora_name")
    exec(ast.unparse(parser), vars(module))

    helper = module.PEFTHelper.from_dict(config)
    helper.validate_legal(SimpleNamespace(max_lora_rank=max_rank))
    names = (module.parse_fine_tuned_lora_name(key)[0] for key in keys)
    return {name: helper.get_rank_and_scaling(name)[1] for name in names}


@pytest.fixture(params=[restated, rarely(from_source)])
def load(request):
    if request.param is from_source and "VLLM_SOURCE" not in os.environ:
        pytest.skip("needs VLLM_SOURCE")
    config = Path("adapter/adapter_config.json")
    return lambda max_rank: request.param(json.loads(config.read_text()), list(tensors()), max_rank)


def tensors():
    return load_file("adapter/adapter_model.safetensors")


def exported(base, tuning, **settings):
    module = SFTModule(base, tuning=tuning, optimizer={"lr": 0.01}, **settings)
    fit(module, SFTData("chats.jsonl"))
    module.export_adapter("adapter")
    return module


def served_with():
    """The words of the command in the model card."""
    return shlex.split(re.search("^vllm serve .*", Path("adapter/README.md").read_text(), re.MULTILINE)[0])


def max_rank():
    words = served_with()
    return int(words[words.index("--max-lora-rank") + 1])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_vllm_s_reading_of_two_stages_gives_the_merged_weights(family, load, capsys):
    base = tiny.saved("base", family)
    random_adapter(AutoModelForCausalLM.from_pretrained(base), "first", r=3, target_modules=["q_proj"], use_rslora=True)
    module = exported(base, LoRA(r=16, alpha=8), adapters="first")
    before = AutoModelForCausalLM.from_pretrained(base).state_dict()
    after = module.tuning.merged(module.model).state_dict()

    for name, scaling in load(max_rank()).items():
        down, up = (tensors()[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        if ".experts" in name:  # as `_stack_moe_lora_weights` takes them apart
            weight = name.replace("base_layer", "gate_up_proj") if "base_layer" in name else f"{name}.down_proj"
            down = down.reshape(4, -1, down.shape[-1])
            up = up.reshape(len(up), -1, 4).permute(2, 0, 1)
        else:
            weight = f"{name}.weight"
            assert name.rpartition(".")[2] in LINEARS
        torch.testing.assert_close(before[weight] + scaling * up @ down, after.pop(weight), rtol=0, atol=1e-6)

    torch.testing.assert_close(after, {name: before[name] for name in after})
    assert ("--enable-mixed-moe-lora-format" in served_with()) == (family == "qwen3_moe")
    assert "vLLM" not in capsys.readouterr().err


@pytest.mark.slow
def test_keys_have_the_prefix_that_vllm_maps_for_a_multimodal_class(load):
    exported(families.saved("base", "Qwen3.5"), LoRA())

    names = load(max_rank())

    assert names and all(name.startswith("model.language_model.layers.") for name in names)
    assert {name.rpartition(".")[2] for name in names} <= LINEARS


@pytest.mark.parametrize(
    ("tuning", "settings", "reason"),
    [
        (LoRA(), {"added_tokens": ["river"]}, "trained rows of the embeddings"),
        (LoRA(use_dora=True), {}, "DoRA"),
        rarely(LoRA(modules_to_save=["lm_head"]), {}, "modules that are trained in full"),
        rarely(LoRA(bias="all"), {}, "trained biases"),
        rarely(LoRA(r=513, target_modules=["q_proj"]), {}, "a rank above 512"),
    ],
)
def test_an_adapter_that_vllm_refuses_says_so_and_points_to_the_merged_model(
    tuning, settings, reason, load, llama, capsys
):
    exported(llama, tuning, **settings)

    with pytest.raises(ValueError):
        load(512)
    for text in (" ".join(capsys.readouterr().err.split()), Path("adapter/README.md").read_text()):
        assert f"vLLM cannot serve this adapter, which has {reason}. Serve the merged model" in text
        assert "vllm serve" not in text


def test_so_does_one_on_half_of_the_experts_weights(capsys):
    exported(tiny.saved("base", "qwen3_moe"), LoRA(exclude_modules=["experts.gate_up_proj"]))

    assert "other than the experts' gate_up_proj and down_proj together" in " ".join(capsys.readouterr().err.split())
