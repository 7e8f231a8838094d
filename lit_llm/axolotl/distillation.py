"""Axolotl's KD plugin. It names no teacher, but reads a teacher's log-probs from the rows or from a server."""

from lit_llm.axolotl.conversion import Section
from lit_llm.axolotl.keys import NO_EFFECT

PLUGIN = "KDPlugin"
ROW_TYPES = tuple(f"axolotl.integrations.kd.chat_template{loader}" for loader in ("", ".load", ".load_legacy"))

_DIVERGENCES = {0.0: "forward", 1.0: "reverse", 0.5: "jsd"}
_SERVER_KEYS = ("kd_online_server_base_url", "kd_online_server", "kd_online_timeout")
_LOSS_KEYS = ("kd_alpha", "kd_ce_alpha", "kd_beta", "kd_temperature", "kd_normalize_topk")
_ONLINE_LOSS_KEYS = ("kd_online_topk", "kd_temperature_min")


def translate_distillation(config: Section) -> None:
    if any(path.endswith(PLUGIN) for path in config.names("plugins")):
        config.skip("distillation is built in", "plugins")
    if config.get("kd_trainer") and config.get("rl"):
        config.refuse("distillation together with a preference loss", "kd_trainer", "rl")
    elif config.get("kd_trainer"):
        config.put("model.class_path", "DistillModule", "kd_trainer")
        how = "the teacher runs beside the student, and no stored or served log-probs are read; add model.teacher"
        config.differs(how, "kd_trainer", *_SERVER_KEYS)
        _loss(config)
        if config.get("kd_online_server_base_url", str):
            _online_loss(config)
    config.skip(NO_EFFECT, "kd_trainer", *_SERVER_KEYS, *_LOSS_KEYS, *_ONLINE_LOSS_KEYS)


def _loss(config: Section) -> None:
    config.copy("kd_temperature", float, "model.temperature")
    beta = config.get("kd_beta", float, 0.0)
    if beta in _DIVERGENCES:
        config.put("model.divergence", _DIVERGENCES[beta], "kd_beta")
    else:
        config.refuse("an uneven mixture in the Jensen-Shannon divergence; use 0, 0.5 or 1", "kd_beta")
    if config.get("kd_normalize_topk", bool):
        config.refuse("renormalising the student over the teacher's likeliest tokens", "kd_normalize_topk")
    alpha = config.positive("kd_alpha", float, 1.0)
    config.put("model.sft_weight", round(config.get("kd_ce_alpha", float, 0.0) / alpha, 6), "kd_ce_alpha", "kd_alpha")
    if alpha != 1:
        config.differs("the loss is Axolotl's divided by kd_alpha, since the divergence has the weight 1", "kd_alpha")


def _online_loss(config: Section) -> None:
    if config.get("kd_temperature_min", float) is not None:
        config.refuse("a schedule for the temperature", "kd_temperature_min")
    if config.get("kd_online_topk", int):
        config.put("model.top_k", config.positive("kd_online_topk"), "kd_online_topk")
        config.differs("the tokens beyond the top k count as one more class, and are not left out", "kd_online_topk")
