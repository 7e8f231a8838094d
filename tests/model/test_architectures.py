"""Many more architectures than the everyday tests have, each against a plain loop."""

import copy
import re

import pytest
from transformers import AutoConfig

from lit_llm import SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import SGD, assert_same_run, fit

pytestmark = pytest.mark.exhaustive

# Each applies to the architectures that have such a setting. The window is longer than the self-check's sequences.
SMALL = {
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk decoder_layers encoder_layers",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim decoder_attention_heads",
    1: "n_group topk_group first_k_dense_replace",
    8: "head_dim kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank",
    20: "sliding_window window_size attention_window_size",
    32: "word_embed_proj_dim",
    48: "ffn_dim decoder_ffn_dim dff",
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0}
OWN = {
    "bert": {"is_decoder": True},
    "ministral3": {"rope_parameters": YARN | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.5}},
    "falcon_h1": tiny.MAMBA | {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8},
    "gemma4_text": {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8, "global_head_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "modernbert-decoder": {"pad_token_id": 263, "bos_token_id": 262, "local_attention": 40, "sliding_window": 20},
    "qwen2": {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
    "roberta": {"pad_token_id": 1, "is_decoder": True},
}

FAST = """
    apertus arcee bert biogpt bitnet codegen cohere2 ctrl deepseek_v2 deepseek_v3 diffllama ernie4_5 ernie4_5_moe
    exaone4 gemma gemma3_text gemma3n_text gemma4_text glm glm4 glm4_moe gpt_bigcode gptj granitemoe helium
    hunyuan_v1_dense jetmoe ministral ministral3 mixtral modernbert-decoder nanochat olmo olmo2 olmo3 olmoe opt
    falcon_h1 mamba2 qwen3_5_text qwen3_next
    persimmon phi3 phimoe qwen2 qwen2_moe qwen3 seed_oss smollm3 starcoder2 vaultgemma
"""
PLAIN = """
    bart deepseek_v32 doge falcon falcon_mamba gpt_neo jamba llama4_text mamba minimax mpt nemotron
    openai-gpt recurrent_gemma roberta rwkv stablelm xglm
"""


def small_model(family):
    known = AutoConfig.for_model(family).to_dict()
    settings = {name: value for value, names in SMALL.items() for name in names.split() if name in known}
    settings |= {name: 0.0 for name in known if re.search("dropout|pdrop|jitter|layerdrop", name) and known[name]}
    if "kv_lora_rank" in known:  # latent attention has as many key heads as query heads
        settings["num_key_value_heads"] = 4
    kinds = sorted(set(known.get("layer_types") or ()))
    if len(kinds) == 2:
        settings["layer_types"] = kinds[::-1]
    return tiny.model(family, **settings | OWN.get(family, {}))


@pytest.mark.parametrize("family", (FAST + PLAIN).split())
def test_three_steps_equal_a_plain_loop(family, rows):
    expected = small_model(family)
    module = SFTModule(copy.deepcopy(expected), tokenizer=tiny.tokenizer(), **SGD)

    curves = fit(module, SFTData("chats.jsonl", global_batch_size=4, shuffle=False))

    assert_same_run(curves, module.model, plain.train(expected, rows, 4), expected)
    assert module.supports_trees == (family in FAST.split())


def test_a_model_that_attends_to_later_tokens_is_refused(rows):
    with pytest.raises(UserError, match="later tokens"):
        fit(SFTModule(tiny.saved("encoder", "bert")), SFTData("chats.jsonl"))
