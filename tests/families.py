"""Tiny random checkpoints of current families, each of the class that its family ships as.

A family's default config is shrunk by the names of its settings, and `OWN` has what that cannot guess.
"""

import re

import torch
import transformers
from transformers import AutoConfig

from tests import tiny

# Each applies to the configs that have such a setting.
SMALL = {
    1: """n_group topk_group first_k_dense_replace n_shared_experts num_shared_experts n_groups mamba_n_groups
        num_dense_layers""",
    2: """num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads index_n_heads
        o_groups num_experts_per_token""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts num_attention_heads linear_num_value_heads
        linear_num_heads mamba_n_heads mamba_num_heads num_heads""",
    8: """head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim global_head_dim hidden_size_per_layer_input mamba_d_state ssm_state_size state_size o_lora_rank
        laurel_rank query_pre_attn_scalar""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank
        moe_shared_expert_intermediate_size mamba_d_head mamba_head_dim mamba_chunk_size chunk_size index_head_dim""",
    20: "sliding_window attention_chunk_size",
    32: "hidden_size",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    264: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings",
}
SMALL_TOWER = {
    1: "num_hidden_layers depth num_blocks",
    2: "num_attention_heads num_heads num_key_value_heads",
    4: "patch_size num_position_embeddings position_embedding_size",
    8: "image_size head_dim",
    16: "hidden_size intermediate_size embed_dim output_proj_dims",
    32: "out_hidden_size",
}
SPECIAL_IDS = {"bos_token_id": 262, "eos_token_id": 256, "pad_token_id": 263}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
MROPE = {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}

# By a name for the docs: the model type, its class, and the text model's own settings.
FAMILIES = {
    "Llama": ("llama", "LlamaForCausalLM", {}),
    "Llama 4": ("llama4", "Llama4ForConditionalGeneration", {"num_experts_per_tok": 1}),
    "Llama 3.2 Vision": (
        "mllama",
        "MllamaForConditionalGeneration",
        {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    ),
    "Mistral": ("mistral", "MistralForCausalLM", {}),
    "Ministral 3": ("mistral3", "Mistral3ForConditionalGeneration", {"model_type": "ministral3"}),
    "Mixtral": ("mixtral", "MixtralForCausalLM", {}),
    "Qwen2.5": ("qwen2", "Qwen2ForCausalLM", {}),
    "Qwen2.5-VL": ("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", MROPE),
    "Qwen3": ("qwen3", "Qwen3ForCausalLM", {}),
    "Qwen3 MoE": ("qwen3_moe", "Qwen3MoeForCausalLM", {}),
    "Qwen3-VL": ("qwen3_vl", "Qwen3VLForConditionalGeneration", MROPE),
    "Qwen3-VL MoE": ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", MROPE),
    "Qwen3-Next": ("qwen3_next", "Qwen3NextForCausalLM", LINEAR),
    "Qwen3.5": ("qwen3_5", "Qwen3_5ForConditionalGeneration", LINEAR | MROPE),
    "Qwen3.5 MoE": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", LINEAR | MROPE),
    "Qwen4": ("qwen4", "Qwen4ForConditionalGeneration", MROPE),
    "Gemma 2": ("gemma2", "Gemma2ForCausalLM", {}),
    "Gemma 3": ("gemma3", "Gemma3ForConditionalGeneration", {}),
    "Gemma 4": ("gemma4", "Gemma4ForConditionalGeneration", {"hidden_size_per_layer_input": 0}),
    "Gemma 4 E2B, E4B": ("gemma4", "Gemma4ForConditionalGeneration", SHARED_KV),
    "Gemma 4 MoE": (
        "gemma4",
        "Gemma4ForConditionalGeneration",
        {
            "enable_moe_block": True,
            "hidden_size_per_layer_input": 0,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM", {"rope_parameters": ROPE}),
    "Nemotron-H": ("nemotron_h", "NemotronHForCausalLM", {"layers_block_type": ["mamba", "mlp", "attention", "moe"]}),
    "Granite 3": ("granite", "GraniteForCausalLM", {}),
    "Granite MoE": ("granitemoe", "GraniteMoeForCausalLM", {}),
    "Granite 4 H": ("granitemoehybrid", "GraniteMoeHybridForCausalLM", LINEAR | MAMBA),
    "Bamba": ("bamba", "BambaForCausalLM", MAMBA | {"attn_layer_indices": [1]}),
    "Falcon-H1": ("falcon_h1", "FalconH1ForCausalLM", MAMBA | {"mamba_d_ssm": 64}),
    "Mamba-2": ("mamba2", "Mamba2ForCausalLM", {"num_heads": 8}),
    "Jamba": ("jamba", "JambaForCausalLM", {"attn_layer_period": 2, "attn_layer_offset": 1}),
    "LFM2": ("lfm2", "Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}),
    "LFM2 MoE": ("lfm2_moe", "Lfm2MoeForCausalLM", {"layer_types": ["conv", "full_attention"]}),
    "LFM2-VL": ("lfm2_vl", "Lfm2VlForConditionalGeneration", {"layer_types": ["conv", "full_attention"]}),
    "Kimi Linear": ("kimi_linear", "KimiLinearForCausalLM", LINEAR),
    "OLMo 3": ("olmo3", "Olmo3ForCausalLM", {}),
    "OLMo Hybrid": ("olmo_hybrid", "OlmoHybridForCausalLM", LINEAR),
    "DeepSeek-V3": ("deepseek_v3", "DeepseekV3ForCausalLM", {}),
    "DeepSeek-V3.2": ("deepseek_v32", "DeepseekV32ForCausalLM", {}),
    "DeepSeek-V4": (
        "deepseek_v4",
        "DeepseekV4ForCausalLM",
        {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
    ),
    "GLM-4.5": ("glm4_moe", "Glm4MoeForCausalLM", {"head_dim": 8}),
    "GLM-5": ("glm_moe_dsa", "GlmMoeDsaForCausalLM", {}),
    "MiniMax-M1": ("minimax", "MiniMaxForCausalLM", {}),
    "MiniMax-M2": ("minimax_m2", "MiniMaxM2ForCausalLM", {}),
    "ERNIE 4.5 MoE": ("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", {}),
    "Hunyuan MoE": ("hunyuan_v1_moe", "HunYuanMoEV1ForCausalLM", {"head_dim": 8}),
    "EXAONE 4": ("exaone4", "Exaone4ForCausalLM", {}),
    "Command A": ("cohere2", "Cohere2ForCausalLM", {}),
    "Phi-4": ("phi3", "Phi3ForCausalLM", {}),
    "Phi-4 multimodal": ("phi4_multimodal", "Phi4MultimodalForCausalLM", {}),
    "SmolLM3": ("smollm3", "SmolLM3ForCausalLM", {}),
    "SmolVLM": ("smolvlm", "SmolVLMForConditionalGeneration", {}),
    "LLaVA-NeXT": ("llava_next", "LlavaNextForConditionalGeneration", {}),
    "Voxtral": ("voxtral", "VoxtralForConditionalGeneration", {}),
    "Laguna": ("laguna", "LagunaForCausalLM", {}),
    "Apertus": ("apertus", "ApertusForCausalLM", {}),
    "Seed-OSS": ("seed_oss", "SeedOssForCausalLM", {}),
}
# For the towers, by model type.
TOWERS = {
    "gemma4": {"vision_config": {}, "audio_config": {"subsampling_conv_channels": [8, 4]}},
    "qwen3_vl": {"vision_config": {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {"vision_config": {"deepstack_visual_indexes": [0]}},
    "llama4": {"vision_config": {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}},
    "mllama": {"vision_config": {"num_global_layers": 1, "vision_output_dim": 32, "attention_heads": 2}},
    "phi4_multimodal": {
        "vision_config": {"crop_size": 8},
        "audio_config": {"ext_pw_out_channel": 16, "depthwise_separable_out_channel": 16, "nemo_conv_channels": 4},
    },
}


def _shrunk(known, sizes):
    return {name: size for size, names in sizes.items() for name in names.split() if known.get(name)}


def _text_settings(default):
    known = default.to_dict()
    settings = _shrunk(known, SMALL) | SPECIAL_IDS | {"num_hidden_layers": 2, "initializer_range": 0.1}
    settings |= {name: 0.0 for name in known if re.search("dropout|pdrop|jitter", name) and known[name]}
    if "kv_lora_rank" in known:  # latent attention has as many key heads as query heads
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    kinds = list(dict.fromkeys(known.get("layer_types") or ()))
    if len(kinds) > 1:
        settings |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    return settings


def config(family, **changes):
    model_type, _, own = FAMILIES[family]
    default = AutoConfig.for_model(model_type, **{key: {} for key in TOWERS.get(model_type, ())})
    text = _text_settings(default.get_text_config()) | own | changes
    if "layers_block_type" in text:
        del text["num_hidden_layers"]
        text.pop("layer_types", None)
    settings = text
    if default.get_text_config() is not default:
        settings = {"text_config": {"model_type": default.text_config.model_type} | text}
    for key in default.sub_configs.keys() - {"text_config"}:
        tower = getattr(default, key).to_dict()
        settings[key] = _shrunk(tower, SMALL_TOWER) | TOWERS.get(model_type, {}).get(key, {})
        settings[key]["model_type"] = tower["model_type"]
    return AutoConfig.for_model(model_type, **settings)


def shipped_class(family):
    return getattr(transformers, FAMILIES[family][1])


def model(family, **changes):
    torch.manual_seed(0)
    built = shipped_class(family)(config(family, **changes))
    for part in built.modules():
        # Gemma 4 learns the scale of its scores. At 1, its own fp32 gradients are off from fp64's by 1e-3.
        if getattr(part, "scaling", None) == 1.0 and hasattr(part, "q_norm"):
            part.q_norm.weight.data /= 8
    return built


def saved(folder, family, **changes):
    model(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
