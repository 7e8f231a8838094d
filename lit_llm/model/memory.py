"""How many tokens a forward pass can hold."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel

# Off a GPU, longer rows are no faster, and take memory that other programs want.
_HOST_TOKENS = 1024
_LEAST_TOKENS, _MOST_TOKENS = 512, 16384


def activation_bytes(config: PreTrainedConfig, checkpointing: bool) -> int:
    """Roughly what one token keeps for the backward pass, reckoned in fp32."""
    config = config.get_text_config()
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    layer = 10 * width + 4 * inner
    return 4 * (layers * width + layer if checkpointing else layers * layer)


def fitting_tokens(model: PreTrainedModel, checkpointing: bool) -> int:
    """A good `micro_batch_tokens` for `model`'s device. It never depends on what is free, which varies."""
    if model.device.type != "cuda":
        return _HOST_TOKENS
    total = torch.cuda.get_device_properties(model.device).total_memory
    # A trained weight has a gradient and two moments.
    fixed = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())
    tokens = int(0.7 * (total - fixed) / activation_bytes(model.config, checkpointing))
    return min(max(tokens // _LEAST_TOKENS, 1) * _LEAST_TOKENS, _MOST_TOKENS)
