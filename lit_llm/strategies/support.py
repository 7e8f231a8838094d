"""The combinations that cannot work, each with its reason. The docs' table is tested against this."""

from lit_llm.optim import ADAMW_8BIT
from lit_llm.strategies.backend import Backend
from lit_llm.tuning import Tuning

# These treat every number by itself, so a shard of a weight takes the update that it would as part of the whole.
_ELEMENTWISE = ("adamw", "adam", "sgd", "rmsprop", "adamax", "nadam", "radam", "adadelta")


def obstacle(
    backend: Backend, tuning: Tuning, optimizer: str, precision: str, compiles: bool = False, needs_logits: bool = False
) -> str | None:
    """Why the `backend` cannot train in this way, if it cannot."""
    if compiles and (tuning.quantizes or not backend.supports_compile):
        return "model.compile needs unquantised weights, and one device, ddp or fsdp"
    if not backend.shards:
        return None
    strategy = backend.name
    if needs_logits and not backend.has_whole_logits:
        return f"the objective compares whole distributions, which no rank has under {strategy}; use fsdp or zero3"
    if tuning.changes_active_set:
        method = type(tuning).__name__
        return f"{method} cannot run under {strategy}, which fixes what trains when it shards the model; use ddp"
    if tuning.quantizes and not backend.shards_quantized:
        return f"a quantised base cannot run under {strategy}, which cannot shard quantised tensors; use ddp or fsdp"
    if optimizer.lower() == ADAMW_8BIT:
        return f"{ADAMW_8BIT} cannot run under {strategy}: its blocks would depend on the shards; use adamw, or ddp"
    if optimizer.lower().removeprefix("torch.optim.") not in _ELEMENTWISE:
        return f"the optimizer {optimizer} may need whole weights, and {strategy} gives it shards; use adamw, or ddp"
    if precision == "16-mixed":
        return f"16-mixed cannot run under {strategy}, as ranks would scale their losses apart; use bf16-mixed"
    return None
