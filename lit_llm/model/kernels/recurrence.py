"""A causal convolution and a recurrent scan over a prefix tree, made of calls to a model's own functions.

A segment's convolution starts from its ancestors' last tokens, and its scan from its parent's final state. Nothing is
changed in place, so gradients flow back through each fork.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_llm.model.attention import Unsupported
from lit_llm.model.code import unwrapped
from lit_llm.model.kernels.scan_fake import traced_scan
from lit_llm.model.tree import Tree

# "torch" is the model's reference code, and "fused" the CUDA kernels that transformers calls if they are installed.
# "traced" is for dry runs: it moves and keeps the tensors that "fused" does, and computes nothing.
ScanKernel = Literal["torch", "fused", "traced"]

_TORCH_CHUNK = 32  # a chunk's work grows with the square of its tokens, and a fused kernel hides that


@dataclass(frozen=True)
class Scan:
    """A kind of scan function, by the names of its parameters.

    Attributes:
        by_token: The inputs of shape [sequences, tokens, ...]. The first is like the output.
        initial: The states to start from, [sequences, ...].
        returns_final: The flag that asks for the final states beside the output.
        package: The package that has its CUDA kernel.
        takes_lengths: Whether that kernel takes sequences of any lengths in one row, each with a state of its own.
    """

    by_token: tuple[str, ...]
    initial: str
    returns_final: str
    package: str
    takes_lengths: bool

    @property
    def parameters(self) -> set[str]:
        return {*self.by_token, self.initial, self.returns_final, "chunk_size"}


DELTA_RULE = Scan(
    ("value", "key", "query", "g", "beta"), "initial_state", "output_final_state", "fla", takes_lengths=True
)
MAMBA_2 = Scan(
    ("hidden_states", "B", "C", "dt"), "initial_states", "return_final_states", "mamba_ssm", takes_lengths=False
)


def tree_convolution(convolve: Callable, conv1d: nn.Conv1d, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """One call of `convolve`, for `hidden_states` [1, channels, tokens], with each segment's window put before it."""
    tree = _given_tree(kwargs)
    window = (conv1d.kernel_size[0] - 1) * conv1d.dilation[0]
    sources, outputs = tree.plan(_with_windows, window)
    rows = F.pad(hidden_states.squeeze(0).T, (0, 0, 0, 1))  # a row of zeros, for the time before a sequence
    extended = rows.index_select(0, sources).T[None]
    return convolve(conv1d, extended, *args, **kwargs).squeeze(0).T.index_select(0, outputs).T[None]


def _with_windows(tree: Tree, window: int) -> tuple[Tensor, Tensor]:
    """The row's token at each place of the extended row, and the place of each token there."""
    zeros = tree.segments[-1].end
    sources: list[int] = []
    outputs: list[int] = []
    for number, span in enumerate(tree.spans):
        earlier = [token for part in tree.context(number, span.start, window + 1) for token in part]
        sources += [zeros] * (window - len(earlier)) + earlier
        outputs += range(len(sources), len(sources) + len(span))
        sources += span
    return tree.upload(torch.tensor(sources)), tree.upload(torch.tensor(outputs))


@dataclass(frozen=True)
class _Call:
    """Segments that one call scans. Their parents are all in earlier calls.

    Attributes:
        shape: Of the call's tokens: a row for each segment, or one row for all if there are `bounds`.
        bounds: Where each segment starts in that row, and where the last ends: on the CPU, and on the device.
    """

    segments: list[int]
    shape: tuple[int, int]
    has_children: bool
    bounds: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class _Schedule:
    calls: list[_Call]
    sources: Tensor  # the row's token at each place of the calls' inputs, laid end to end
    outputs: Tensor  # the place of each of the row's tokens there


def tree_scan(scan: Scan, kernel: ScanKernel, function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `function`, as a mixer calls it with no cache: on one row, and with no initial state."""
    tree = _given_tree(kwargs)
    names = list(inspect.signature(unwrapped(function)).parameters)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    schedule = tree.plan(_by_depth if scan.takes_lengths and kernel != "torch" else _by_length)
    sizes = [math.prod(call.shape) for call in schedule.calls]
    inputs = {name: arguments[name].squeeze(0).index_select(0, schedule.sources).split(sizes) for name in scan.by_token}

    finals: dict[int, Tensor] = {}
    outputs = []
    for number, call in enumerate(schedule.calls):
        own = arguments | {name: parts[number].unflatten(0, call.shape) for name, parts in inputs.items()}
        parents = [tree.segments[segment].parent for segment in call.segments]
        own[scan.initial] = _initial_states(parents, finals)
        own[scan.returns_final] = call.has_children
        if call.bounds:
            own["cu_seqlens_cpu"], own["cu_seqlens"] = call.bounds
        result = _run(scan, kernel, function, own, names[: len(args)], len(call.segments))
        output, final = result if isinstance(result, tuple) else (result, None)
        outputs.append(output.flatten(0, 1))
        if call.has_children:
            assert final is not None
            finals |= dict(zip(call.segments, final.unbind(), strict=True))
    output = torch.cat(outputs).index_select(0, schedule.outputs)[None]
    return (output, None) if scan is DELTA_RULE else output


def _run(
    scan: Scan, kernel: ScanKernel, function: Callable, arguments: dict[str, Any], positional: list[str], count: int
) -> Any:
    if kernel == "traced":
        return traced_scan(count, arguments[scan.initial], *(arguments[name] for name in scan.by_token))
    if kernel == "torch":
        length = arguments[scan.by_token[0]].shape[1]
        return unwrapped(function)(**arguments | {"chunk_size": math.ceil(length / math.ceil(length / _TORCH_CHUNK))})
    # The kernel has other names for the arguments that the mixer passes by position.
    by_name = {name: value for name, value in arguments.items() if name not in positional}
    return function(*(arguments[name] for name in positional), **by_name)


def _initial_states(parents: list[int], finals: dict[int, Tensor]) -> Tensor | None:
    if max(parents) < 0:
        return None
    zeros = torch.zeros_like(finals[max(parents)])
    return torch.stack([finals.get(parent, zeros) for parent in parents])


def _by_depth(tree: Tree) -> _Schedule:
    """One call for each depth, with no padding."""
    depths = _depths(tree)
    parents = {segment.parent for segment in tree.segments}
    calls = []
    for depth in range(max(depths) + 1):
        segments = [number for number, own in enumerate(depths) if own == depth]
        bounds = torch.tensor([0, *accumulate(len(tree.spans[number]) for number in segments)])
        has_children = not parents.isdisjoint(segments)
        calls.append(_Call(segments, (1, int(bounds[-1])), has_children, (bounds, tree.upload(bounds))))
    return _scheduled(tree, calls)


def _by_length(tree: Tree) -> _Schedule:
    """Calls on rectangles. Padding would change a final state, so only leaves are padded, to those of like length."""
    depths = _depths(tree)
    parents = {segment.parent for segment in tree.segments}
    inner = defaultdict(list)
    leaves = defaultdict(list)
    for number, span in enumerate(tree.spans):
        if number in parents:
            inner[depths[number], len(span)].append(number)
        else:
            leaves[round(math.log(math.ceil(len(span) / _TORCH_CHUNK), 1.5))].append(number)
    calls = []
    for segments in [*(inner[key] for key in sorted(inner)), *leaves.values()]:
        longest = max(len(tree.spans[number]) for number in segments)
        calls.append(_Call(segments, (len(segments), longest), has_children=segments[0] in parents))
    return _scheduled(tree, calls)


def _scheduled(tree: Tree, calls: list[_Call]) -> _Schedule:
    sources = []
    outputs = np.empty(tree.segments[-1].end, np.int64)
    place = 0
    for call in calls:
        for span in (tree.spans[number] for number in call.segments):
            padded = len(span) if call.bounds else call.shape[1]
            # The padding repeats the last token. It comes after every token whose output is used.
            sources.append(np.minimum(span.start + np.arange(padded), span.stop - 1))
            outputs[span.start : span.stop] = place + np.arange(len(span))
            place += padded
    return _Schedule(calls, tree.upload(torch.tensor(np.concatenate(sources))), tree.upload(torch.tensor(outputs)))


def _depths(tree: Tree) -> list[int]:
    depths: list[int] = []
    for segment in tree.segments:
        depths.append(depths[segment.parent] + 1 if segment.parent >= 0 else 0)
    return depths


def _given_tree(kwargs: dict[str, Any]) -> Tree:
    if kwargs.get("prefix_tree") is None:
        raise Unsupported("its layers do not pass arguments on to their recurrent mixers")
    return kwargs.pop("prefix_tree")
