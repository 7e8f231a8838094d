"""Records the router logits of a mixture of experts, for the experts' load and the load-balancing loss.

The loss is transformers' own, taken over each sequence by itself. So it does not depend on how a step is split.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_llm.batch import Batch
from lit_llm.model.config import expert_count


class Routers:
    """A model's routers, in the order of its layers.

    Attributes:
        load: [layers, experts] how often each expert was chosen in training, since `load` was last cleared.
        imbalance: The last micro-batch's load-balancing loss, summed over examples. Even routing gives each `top_k`.
    """

    def __init__(self, routers: list[nn.Module], logits_index: int, experts: int, top_k: int) -> None:
        self._routers = routers
        self._logits_index = logits_index  # where the logits are, if a router returns a tuple
        self._top_k = top_k
        self.experts = experts
        self.load = torch.zeros(len(routers), experts)
        self.imbalance = torch.zeros(())

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self | None:
        """The modules that the model itself names as the source of its router logits. None for a dense model."""
        config = model.config.get_text_config()
        experts = expert_count(config)
        recordable = (part.can_record_outputs for part in model.modules() if isinstance(part, PreTrainedModel))
        spec = next((outputs["router_logits"] for outputs in recordable if "router_logits" in outputs), None)
        kind = getattr(spec, "target_class", spec)
        if not (isinstance(kind, type) and experts and hasattr(config, "num_experts_per_tok")):
            return None
        suffix = getattr(spec, "layer_name", None) or ""
        named = (part for name, part in model.named_modules() if name.endswith(suffix))
        found = [part for part in named if issubclass(type(part), kind)]
        return cls(found, getattr(spec, "index", 1), experts, config.num_experts_per_tok) if found else None

    def keep(self, model: nn.Module) -> None:
        """Release the routers that a pipeline stage does not have. They keep their rows in `load`."""
        present = set(model.modules())
        self._routers = [router if router in present else nn.Identity() for router in self._routers]

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._logits: dict[nn.Module, list[Tensor]] = defaultdict(list)

        def record(router: nn.Module, _: Any, output: Any) -> None:
            logits = output[self._logits_index] if isinstance(output, tuple) else output
            self._logits[router].append(logits.reshape(-1, self.experts))

        with ExitStack() as hooks:
            for router in self._routers:
                hooks.enter_context(router.register_forward_hook(record))
            yield

    def routing(self, members: Tensor, is_load: bool) -> Tensor:
        """[tokens, 2 * experts]: each token's probabilities and its choices, summed over the layers just recorded.

        `members` [sequences, tokens] is 1 where a sequence has a token, so a shared token counts as often as it occurs.
        """
        total = members.new_zeros(members.shape[1], 2 * self.experts)
        self.load = self.load.to(members.device)
        for layer, router in enumerate(self._routers):
            if router in self._logits:
                probabilities = torch.cat(self._logits.pop(router))[: len(total)].float().softmax(-1)
                choices = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top_k).indices, 1.0)
                total = total + torch.cat([probabilities, choices], dim=1)
                if is_load:
                    self.load[layer] += (members.sum(0)[:, None] * choices).sum(0)
        return total

    def balance(self, batch: Batch, members: Tensor, routing: Tensor, summed: Callable[[Tensor], Tensor]) -> None:
        """Set `imbalance`. `summed` all-reduces over the ranks that each have some of the tokens."""
        with torch.autocast(members.device.type, enabled=False):
            totals = summed(members @ F.pad(routing, (0, 1), value=len(self._routers)))
        probabilities, choices = (totals[:, :-1] / totals[:, -1:]).chunk(2, dim=1)
        example_ids = [example for _, example in batch.leaves]
        shares = torch.tensor([1 / example_ids.count(example) for example in example_ids])
        shares = shares.to(members.device, non_blocking=True)
        self.imbalance = self.experts * (shares[:, None] * probabilities * choices).sum()


def members_of(batch: Batch) -> Tensor:
    """[sequences, tokens]: 1 where a token is part of a sequence."""
    members = torch.zeros(len(batch.leaves), len(batch.input_ids))
    for sequence, (number, _) in enumerate(batch.leaves):
        while number >= 0:
            start, end, number = batch.segments[number]
            members[sequence, start:end] = 1
    return members.to(batch.input_ids.device, non_blocking=True)
