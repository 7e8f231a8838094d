import os

import pytest
import torch
from torch import nn

from lit_llm.compat import deepspeed as compat
from tests.ranks import on_ranks


def finds_masters_and_moments():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW([{"params": [layer.weight]}, {"params": [layer.bias]}])
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2, "reduce_bucket_size": 100}}
    engine, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=config | {"gradient_clipping": 0})
    engine.backward(engine(torch.ones(4)).sum())
    engine.step()

    compat.link_moments(engine.optimizer)

    own = layer.bias.chunk(2)[int(os.environ["RANK"])]
    assert compat.master_fragment(layer.bias).get_hp_fragment().equal(own)
    assert compat.master_fragment(layer.bias).get_hp_fragment("exp_avg").tolist() == pytest.approx([0.1, 0.1])


@pytest.mark.slow
def test_a_rank_finds_its_slice_of_the_masters_and_of_every_group_s_moments():
    assert "Traceback" not in on_ranks(2, finds_masters_and_moments)


def test_hooks_are_removed_without_their_handles():
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    layer.register_forward_hook(lambda _, inputs, output: output + 1)

    compat.remove_gathering_hooks(layer)

    assert layer(0) == 0
