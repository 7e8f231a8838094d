"""The model, its tokenizer, its tuning and the objective."""

import re

from lit_llm.axolotl import distillation
from lit_llm.axolotl.conversion import Section
from lit_llm.axolotl.keys import NO_EFFECT, ONLINE_RL, REWARD_MODELS, settle_the_rest

_STORED_QUANTISED = re.compile(r"(?<![a-z])(?:nvfp4|gptq|awq)(?![a-z])", re.IGNORECASE)
_HARMLESS_PLUGINS = ("Liger", "CutCrossEntropy", "Kernels", "ExpertParallel", "SwanLab", "LMEval")
_PAIR_LOSSES = ("sigmoid", "hinge", "ipo")
_OTHER_RL = {"grpo": ONLINE_RL, "gdpo": ONLINE_RL, "ebft": ONLINE_RL}
_CLASSES = {None: ("SFTModule", "SFTData"), "kto": ("KTOModule", "FeedbackData")}
_KTO_WEIGHTS = {"kto_desirable_weight": "model.desirable_weight", "kto_undesirable_weight": "model.undesirable_weight"}
_LORA_KEYS = {
    "lora_r": (int, "r"),
    "lora_alpha": ((int, float), "alpha"),
    "lora_dropout": (float, "dropout"),
    "lora_modules_to_save": (list, "modules_to_save"),
    "peft_use_rslora": (bool, "use_rslora"),
    "peft_use_dora": (bool, "use_dora"),
    "lora_target_parameters": ((list, str), "peft_options.target_parameters"),
    "lora_rank_pattern": (dict, "peft_options.rank_pattern"),
    "lora_alpha_pattern": (dict, "peft_options.alpha_pattern"),
    "peft_layers_to_transform": (list, "peft_options.layers_to_transform"),
    "peft_layers_pattern": ((list, str), "peft_options.layers_pattern"),
    "peft_trainable_token_indices": ((list, dict), "peft_options.trainable_token_indices"),
    "peft_ensure_weight_tying": (bool, "peft_options.ensure_weight_tying"),
}
_NOT_LINEAR = ("embed", "lm_head", "wte", "wpe")  # which "all-linear" leaves out


def translate_model(config: Section) -> None:
    name = config.get("base_model", str)
    config.put("model.pretrained", name, "base_model")
    if _STORED_QUANTISED.search(name):
        how = "by its name, it is quantised in a format that `lit-llm check` may refuse; if so, name a bf16 copy"
        config.differs(how, "base_model")
    if config.get("model_quantization_config", str) in ("Mxfp4Config", "FineGrainedFP8Config"):
        keys = ("model_quantization_config", "model_quantization_config_kwargs")
        config.skip("MXFP4 and FP8 checkpoints are dequantised as they load", *keys)
    if config.get("base_model_config", str, name) == name:
        config.skip(NO_EFFECT, "base_model_config")
    else:
        config.refuse("another model's config; write what differs under model_config", "base_model_config")
    for key in ("revision_of_model", "model_revision"):
        config.copy(key, str, "model.revision")
    config.copy("trust_remote_code", bool, "model.trust_remote_code")
    config.copy("reinit_weights", bool, "model.random_init")
    overrides = config.get("model_config", dict, {}) | config.get("overrides_of_model_config", dict, {})
    if config.get("rope_scaling", dict):
        overrides["rope_scaling"] = config.get("rope_scaling", dict)
    if overrides:
        config.put("model.config_overrides", overrides, "model_config", "overrides_of_model_config", "rope_scaling")
    for key in ("model_type", "type_of_model"):
        _model_class(config, key)
    _tokenizer(config)
    _plugins(config)
    _unfrozen(config)


def _unfrozen(config: Section) -> None:
    """Configs for a model with an image encoder freeze it in this way."""
    names = {pattern.strip("^.*") for pattern in config.names("unfrozen_parameters")}
    if names - {"embed_tokens"} == {"model.language_model", "lm_head"}:
        config.skip("on text, only the language model and its head train", "unfrozen_parameters")


def _model_class(config: Section, key: str) -> None:
    name = config.get(key, str, "AutoModelForCausalLM")
    if name.endswith(("ForCausalLM", "LMHeadModel")):
        config.skip("the model's config names its class", key)
    elif name.endswith(("ForConditionalGeneration", "ForImageTextToText")):
        config.differs("the model is loaded as the class that its config names, and trains on text", key)
    else:
        config.refuse(REWARD_MODELS if name.endswith("Classification") else f"the model class {name}", key)


def _tokenizer(config: Section) -> None:
    config.copy("tokenizer_config", str, "model.tokenizer")
    if config.get("tokenizer_use_mistral_common", bool):
        how = "transformers' tokenizer and the model's Jinja template stand in for mistral-common"
        config.differs(how, "tokenizer_use_mistral_common")
    has_roles = isinstance(config.get("tokens"), dict)  # as in older configs
    special = (config.get("tokens") if has_roles else {}) | config.get("special_tokens", dict, {})
    further = config.within("special_tokens", special).names("additional_special_tokens")
    roles = {role: token for role, token in special.items() if token and role != "additional_special_tokens"}
    if roles:
        config.put("model.special_tokens", roles, "special_tokens", *(["tokens"] if has_roles else []))
    added = [*([] if has_roles else config.names("tokens")), *further]
    if added:
        config.put("model.added_tokens", added, "tokens")
    if further:
        config.differs("additional_special_tokens are added as ordinary tokens", "special_tokens")


def _plugins(config: Section) -> None:
    names = [path.rpartition(".")[2] for path in config.names("plugins") if not path.endswith(distillation.PLUGIN)]
    others = [name for name in names if name.removesuffix("Plugin") not in _HARMLESS_PLUGINS]
    for name in others:
        config.refuse(f"the plugin {name}", "plugins")
    if names and not others:
        config.skip("these plugins change only speed, memory or logging", "plugins")


def translate_tuning(config: Section) -> None:
    adapter = config.get("adapter", str)
    is_4_bit = adapter == "qlora" or config.get("load_in_4bit", bool)
    is_8_bit = config.get("load_in_8bit", bool)
    if adapter not in ("lora", "qlora"):
        if adapter:
            config.refuse(f"the adapter {adapter}", "adapter")
        elif is_4_bit or is_8_bit:
            config.refuse("a quantised model without an adapter", "load_in_4bit" if is_4_bit else "load_in_8bit")
        others = ("lora_target_modules", "lora_target_linear", "peft_init_lora_weights", "bnb_config_kwargs")
        config.skip("all weights train, since there is no adapter", *_LORA_KEYS, *others)
        if config.get("lora_model_dir", str):
            config.refuse("going on with a trained adapter without `adapter: lora`", "lora_model_dir")
        return
    config.put("model.tuning.class_path", "LoRA", "adapter")
    config.copy("lora_model_dir", str, "model.tuning.init_from")
    _targets(config)
    for key, (kind, setting) in _LORA_KEYS.items():
        config.copy(key, kind, f"model.tuning.{setting}")
    start = config.get("peft_init_lora_weights", (bool, str))
    if start in (True, False, "gaussian", "orthogonal"):
        config.put("model.tuning.peft_options.init_lora_weights", start, "peft_init_lora_weights")
    elif start:
        config.refuse(f"adapters that start from {start}", "peft_init_lora_weights")
    if is_4_bit or is_8_bit:
        config.put("model.tuning.quantize", "int4" if is_4_bit else "int8", "load_in_4bit", "load_in_8bit")
    if config.get("bnb_config_kwargs", dict):
        config.differs("bitsandbytes gets lit-llm's own settings; 4 bits are NF4", "bnb_config_kwargs")


def _targets(config: Section) -> None:
    keys = ("lora_target_modules", "lora_target_linear")
    named = config.get("lora_target_modules", (list, str))
    if config.get("lora_target_linear", bool):
        if any(word in name for name in config.names("lora_target_modules") for word in _NOT_LINEAR):
            config.refuse("all linear layers beside the embeddings or the head; list each layer's name", *keys)
        config.put("model.tuning.target_modules", "all-linear", *keys)
    elif named or config.get("lora_target_parameters"):
        config.put("model.tuning.target_modules", named or [], *keys)
    else:
        config.differs("no layer is named, so LoRA goes on all linear layers, and not on peft's choice", "adapter")


def translate_objective(config: Section) -> None:
    method = config.get("rl", str)
    pair_keys = ("rl_beta", "dpo_beta", "dpo_label_smoothing", "dpo_loss_type", "dpo_loss_weights", "rpo_alpha")
    module, data = _CLASSES.get(method, ("DPOModule", "PreferenceData"))
    config.put("model.class_path", module, "rl")
    config.put("data.class_path", data)
    if method in ("dpo", "ipo", "simpo", "orpo", "kto"):
        for key in ("orpo_alpha", "dpo_beta", "rl_beta"):  # of which Axolotl prefers the last
            config.copy(key, float, "model.beta")
        _trl_section(config)
    elif method:
        config.refuse(_OTHER_RL.get(method, f"the method {method}"), "rl")
    if method == "dpo":
        _dpo_losses(config)
    elif method == "ipo":
        config.put("model.loss", "ipo", "rl")
    elif method == "simpo":  # TRL's defaults
        config.put("model.loss", "simpo", "rl")
        config.put("model.target_margin", config.get("simpo_gamma", float, 0.5), "simpo_gamma")
        config.put("model.sft_weight", config.get("cpo_alpha", float, 1.0), "cpo_alpha")
    elif method == "orpo":
        config.put("model.loss", "orpo", "rl")
        config.differs("ORPO's cross-entropy is over the chosen answers, without their prompts", "rl")
    elif method == "kto":
        for key, setting in _KTO_WEIGHTS.items():
            if config.get(key, float):  # Axolotl takes 0 for 1
                config.copy(key, float, setting)
        config.differs("KTO's baseline is a mean over the whole step, and not over a micro-batch", "rl")
    config.skip(NO_EFFECT, *pair_keys, *_KTO_WEIGHTS, "simpo_gamma", "cpo_alpha", "orpo_alpha")


def _trl_section(config: Section) -> None:
    if config.get("trl", dict):
        trl = config.within("trl", config.get("trl"))
        trl.copy("beta", float, "model.beta")
        settle_the_rest(trl, {}, {ONLINE_RL: "*"})
        config.settle("trl")


def _dpo_losses(config: Section) -> None:
    """One pair loss, and beside it TRL's `sft`."""
    keys = ("dpo_loss_type", "dpo_loss_weights")
    config.copy("dpo_label_smoothing", float, "model.label_smoothing")
    config.copy("rpo_alpha", float, "model.sft_weight")
    names = config.names("dpo_loss_type") or ["sigmoid"]
    weights = config.get("dpo_loss_weights", list) or [1.0] * len(names)
    pair_losses = [name for name in names if name != "sft"]
    if len(pair_losses) != 1 or pair_losses[0] not in _PAIR_LOSSES or len(weights) != len(names):
        config.refuse(f"the loss {' + '.join(names)}; use one of {', '.join(_PAIR_LOSSES)}, with or without sft", *keys)
        return
    config.put("model.loss", pair_losses[0], *keys)
    for name, weight in zip(names, weights, strict=True):
        if name == "sft" or weight != 1:
            config.put("model.sft_weight" if name == "sft" else "model.dpo_weight", weight, *keys)
