from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from lit_llm.compat import distributed as compat
from tests import tiny
from tests.ranks import on_ranks


def gradient_of(wrapper, module):
    """Each rank's input is its number, so an averaged gradient is 0.5."""
    module.zero_grad()
    wrapper(torch.full((1, 1), float(dist.get_rank()))).sum().backward()
    return module[0].weight.grad.item()


def ddp_ignores_and_lets_go():
    module = nn.Sequential(nn.Linear(1, 1))
    compat.set_ddp_ignored(module, ["0.weight"])
    ignoring = DistributedDataParallel(module)
    assert gradient_of(ignoring, module) == dist.get_rank()

    compat.unhook(ignoring)
    compat.set_ddp_ignored(module, [])
    reducing = DistributedDataParallel(module)
    assert gradient_of(reducing, module) == 0.5

    compat.unhook(reducing)
    assert gradient_of(reducing, module) == dist.get_rank()


def groups_and_shards_are_found():
    compat.default_store().set(f"from {dist.get_rank()}", "here")
    assert compat.default_store().get(f"from {1 - dist.get_rank()}") == b"here"

    with compat.default_timeout(timedelta(minutes=7)):
        group = dist.new_group()
    assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(minutes=7)

    mesh = compat.flattened(init_device_mesh("cpu", (2, 1), mesh_dim_names=("rows", "columns")), "both")
    assert (mesh.ndim, mesh.size()) == (1, 2)
    assert compat.shard_offset(distribute_tensor(torch.zeros(5, 2), mesh, [Shard(0)])) == (3 * dist.get_rank(), 0)

    layer = fully_shard(nn.Linear(2, 2), mesh=mesh)
    compat.record_trainable(layer)
    assert layer._get_fsdp_state()._is_root


def on_a_rank():
    dist.init_process_group("gloo")
    groups_and_shards_are_found()
    ddp_ignores_and_lets_go()


@pytest.mark.slow
def test_the_private_names_of_ddp_fsdp_and_process_groups():
    assert "Traceback" not in on_ranks(2, on_a_rank)


def test_a_module_computes_with_plain_tensors_for_a_while():
    layer = nn.Linear(1, 1, bias=False)
    own = layer.weight

    with compat.computing_with(layer, {"weight": torch.tensor([[3.0]])}):
        assert layer(torch.ones(1)).item() == 3

    assert layer.weight is own


def test_grouped_experts_skip_the_tokens_of_another_rank():
    experts = next(filter(compat.has_grouped_experts, tiny.model("qwen3_moe").modules()))
    hidden = torch.ones(2, experts.hidden_dim)
    shares = torch.tensor([[1.0], [0.0]])
    expected = experts(hidden, torch.tensor([[0], [0]]), shares)

    compat.keep_local_experts(experts, 1)
    with compat.computing_with(experts, {name: weight[:1] for name, weight in experts.named_parameters()}):
        found = experts(hidden, torch.tensor([[0], [1]]), shares)

    torch.testing.assert_close(found, expected)
