"""What in a model's structure rules out a kind of model parallelism. The weights may be on the meta device."""

from transformers import PreTrainedModel

from lit_llm.compat.distributed import has_grouped_experts
from lit_llm.model.fallbacks import why_no_tree_attention
from lit_llm.model.mixers import mixers_of
from lit_llm.strategies.parallel.sizes import Sizes


def obstacle(model: PreTrainedModel, sizes: Sizes) -> str | None:
    config = model.config.get_text_config()
    reason = why_no_tree_attention(model, longest=1)
    if reason:
        return f"model parallelism needs the fast path, and {reason}"
    if sizes.context > 1 and mixers_of(model):
        return "its recurrent layers need all of a sequence's tokens on one rank, which context parallelism divides"
    if sizes.pipeline > 1 and "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        return "its later layers use the keys and values of earlier ones, which a pipeline's stages do not pass on"
    if sizes.expert > 1 and not any(map(has_grouped_experts, model.modules())):
        return "its experts have no grouped products to divide"
    return None
