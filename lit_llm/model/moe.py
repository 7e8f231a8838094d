"""Watches a mixture of experts' routers, for the experts' load and the loss that balances it.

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
        load: [layers, experts] how often each was chosen in training, since this was last cleared.
        imbalance: Of the last batch, the sum over its examples. Even routing gives each `top_k`.
    """

    def __init__(self, routers: dict[nn.Module, int], experts: int, top_k: int) -> None:
        self._routers, self.experts, self._top_k = routers, experts, top_k
        self.load = torch.zeros(len(routers), experts)
        self.imbalance = torch.zeros(())

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self | None:
        """By the model's own account of where its router logits come from."""
        config = model.config.get_text_config()
        accounts = (part.can_record_outputs for part in model.modules() if isinstance(part, PreTrainedModel))
        spec = next((account["router_logits"] for account in accounts if "router_logits" in account), None)
        kind, index = getattr(spec, "target_class", spec), getattr(spec, "index", 1)
        if (
            not isinstance(kind, type)
            or not (experts := expert_count(config))
            or not hasattr(config, "num_experts_per_tok")
        ):
            return None
        ending = getattr(spec, "layer_name", None) or ""
        found: dict[Any, int] = {
            one: index for name, one in model.named_modules() if isinstance(one, kind) and name.endswith(ending)
        }
        return cls(found, experts, config.num_experts_per_tok) if found else None

    def keep(self, model: nn.Module) -> None:
        """Let go of the routers that a pipeline stage does not have. They keep their rows in `load`."""
        present = set(model.modules())
        self._routers = {one if one in present else nn.Identity(): index for one, index in self._routers.items()}

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._logits: dict[nn.Module, list[Tensor]] = defaultdict(list)

        def note(router: nn.Module, _: Any, output: Any) -> None:
            logits = output[self._routers[router]] if isinstance(output, tuple) else output
            self._logits[router].append(logits.reshape(-1, self.experts))

        with ExitStack() as hooks:
            for router in self._routers:
                hooks.enter_context(router.register_forward_hook(note))
            yield

    def routing(self, members: Tensor, is_load: bool) -> Tensor:
        """[tokens, 2 * experts]: each token's probabilities and its choices, summed over the layers just watched.

        `members` [sequences, tokens] is 1 where a sequence has a token, so a shared one counts as often as it occurs.
        """
        total, self.load = members.new_zeros(members.shape[1], 2 * self.experts), self.load.to(members.device)
        for layer, router in enumerate(self._routers):
            if router in self._logits:
                probabilities = torch.cat(self._logits.pop(router))[: len(total)].float().softmax(-1)
                choices = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top_k).indices, 1.0)
                total = total + torch.cat([probabilities, choices], dim=1)
                if is_load:
                    self.load[layer] += (members.sum(0)[:, None] * choices).sum(0)
        return total

    def balance(self, batch: Batch, members: Tensor, routing: Tensor, summed: Callable[[Tensor], Tensor]) -> None:
        """Set `imbalance`. `summed` adds up over the ranks that each have some of the tokens."""
        with torch.autocast(members.device.type, enabled=False):
            totals = summed(members @ F.pad(routing, (0, 1), value=len(self._routers)))
        probabilities, choices = (totals[:, :-1] / totals[:, -1:]).chunk(2, dim=1)
        example_ids = [owner for _, owner in batch.leaves]
        shares = torch.tensor([1 / example_ids.count(owner) for owner in example_ids]).to(
            members.device, non_blocking=True
        )
        self.imbalance = self.experts * (shares[:, None] * probabilities * choices).sum()


def members_of(batch: Batch) -> Tensor:
    """[sequences, tokens]: 1 where a token is part of a sequence."""
    members = torch.zeros(len(batch.leaves), len(batch.input_ids))
    for sequence, (number, _) in enumerate(batch.leaves):
        while number >= 0:
            start, end, number = batch.segments[number]
            members[sequence, start:end] = 1
    return members.to(batch.input_ids.device, non_blocking=True)
