"""Pipeline parallelism: each stage keeps a run of the layers, and micro-batches pass through on a 1F1B schedule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import PreTrainedModel

from lit_llm.model.layers import layers_of


class Stage:
    """Makes the model's own forward pass run only this stage's layers, from `input` to `output`.

    Every stage keeps the embeddings and the head, so tying them needs no more than adding up their gradients.
    """

    def __init__(self, model: PreTrainedModel, group: ProcessGroup) -> None:
        layers = layers_of(model)
        self.group = group
        self.is_first = group.rank() == 0
        self.is_last = group.rank() == group.size() - 1
        self.stages = [number * group.size() // len(layers) for number in range(len(layers))]
        self.input: Tensor | None = None
        self.output: Tensor | None = None
        for number, stage in enumerate(self.stages):
            if stage != group.rank():
                layers[number] = _Elsewhere(self, layers[number], is_earlier=stage < group.rank())

    def run(
        self, forward: Callable[[int, Tensor | None], Tensor], sizes: Sequence[int], width: int, device: torch.device
    ) -> None:
        """The forward and backward passes of micro-batches with `sizes` tokens.

        `forward` takes a micro-batch's number and what the stage before gave for it, [tokens, width] in fp32. It gives
        the same for the next stage, or on the last one the loss.
        """
        # The schedule sends tensors of one shape. Only what is sent is padded, and not what is computed.
        longest = max(sizes)
        numbers = iter(range(len(sizes)))

        def stage_forward(stage_input: Tensor) -> Tensor:
            number = next(numbers)
            result = forward(number, None if self.is_first else stage_input[: sizes[number]])
            return result[None] if self.is_last else F.pad(result, (0, 0, 0, longest - len(result)))

        carried = torch.empty(longest, width, device="meta", requires_grad=True)
        shapes = (
            torch.empty(1, device="meta") if self.is_first else carried,
            carried[0, :1] if self.is_last else carried,
        )
        place = self.group.rank(), self.group.size(), device
        stage = PipelineStage(_Calling(stage_forward), *place, *shapes, group=self.group)
        schedule = Schedule1F1B(stage, len(sizes), loss_fn=lambda loss, _: loss[0], scale_grads=False)
        tickets = torch.zeros(len(sizes), device=device)
        schedule.step(*[tickets] if self.is_first else [], target=tickets, return_outputs=False)


class _Elsewhere(nn.Module):
    """A placeholder for another stage's layer, with its plain attributes, which some models read."""

    def __init__(self, stage: Stage, layer: nn.Module, is_earlier: bool) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(layer).items() if isinstance(value, str | int)})
        self._stage = stage
        self._is_earlier = is_earlier

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        if self._is_earlier:
            assert self._stage.input is not None
            return self._stage.input[None].to(hidden.dtype)
        self._stage.output = hidden[0]
        return hidden


class _Calling(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function
