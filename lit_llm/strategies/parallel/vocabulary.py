"""Divides the embeddings and the head by token, and scores without any rank seeing all logits."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from lit_llm.compat.distributed import computing_with
from lit_llm.model.scoring import LogitMap, Scores, chunk_size
from lit_llm.strategies.parallel.collectives import all_reduce, copy_to_parallel_region


def divide(model: PreTrainedModel, mesh: DeviceMesh) -> bool:
    """Says whether it did. Ends that an adapter has wrapped stay whole."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or not isinstance(embeddings, nn.Embedding):
        return False
    is_tied = embeddings.weight is head.weight
    parallelize_module(head, mesh, ColwiseParallel(output_layouts=Replicate()), src_data_rank=None)
    if is_tied:
        embeddings.weight = head.weight
    else:
        rows = distribute_tensor(embeddings.weight.detach(), mesh, [Shard(0)], src_data_rank=None)
        embeddings.weight = nn.Parameter(rows, embeddings.weight.requires_grad)
    first, count = _own_rows(embeddings.weight, mesh)
    if embeddings.padding_idx is not None:
        embeddings.padding_idx = embeddings.padding_idx - first if 0 <= embeddings.padding_idx - first < count else None
    embeddings.forward = partial(_embed, embeddings, mesh)  # type: ignore[method-assign]
    return True


def scores(hidden: Tensor, targets: Tensor, head: nn.Linear, logit_map: LogitMap, mesh: DeviceMesh) -> Scores:
    """As `scoring.from_hidden`. Ranks exchange three numbers a token."""
    group = mesh.get_group()
    first, count = _own_rows(head.weight, mesh)
    weight, bias = (one.to_local() if isinstance(one, DTensor) else one for one in (head.weight, head.bias))

    def score(states: Tensor, ids: Tensor) -> Scores:
        logits = logit_map(F.linear(states, weight, bias))
        highest = logits.detach().amax(-1)
        dist.all_reduce(highest, dist.ReduceOp.MAX, group)
        logits = logits - highest[:, None]
        place = ids - first
        own = logits.gather(1, place.clamp(0, count - 1)[:, None])[:, 0] * ((place >= 0) & (place < count))
        own, total = all_reduce(torch.stack([own, logits.exp().sum(-1)]), group)
        return Scores(own - total.log(), own == 0)

    size = chunk_size(hidden.device, logit_map.vocabulary // mesh.size())
    chunks = zip(copy_to_parallel_region(hidden, group).split(size), targets.split(size), strict=True)
    parts = [checkpoint(score, *chunk, use_reentrant=False, early_stop=False) for chunk in chunks]
    return Scores(*(torch.cat(part) for part in zip(*parts, strict=True)))


def _embed(embeddings: nn.Embedding, mesh: DeviceMesh, ids: Tensor) -> Tensor:
    first, count = _own_rows(embeddings.weight, mesh)
    with computing_with(embeddings, {"weight": embeddings.weight.to_local()}):  # type: ignore[attr-defined]
        rows = type(embeddings).forward(embeddings, (ids - first).clamp(0, count - 1))
    return all_reduce(rows * ((ids >= first) & (ids < first + count))[..., None], mesh.get_group())


def _own_rows(weight: Tensor, mesh: DeviceMesh) -> tuple[int, int]:
    """The first of this rank's rows, and their number."""
    share = -(-len(weight) // mesh.size())
    first = share * mesh.get_local_rank()
    return first, min(share, len(weight) - first)
