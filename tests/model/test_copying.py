import torch
from torch import nn

from lit_llm.model.copying import copy_with


def test_a_layer_that_keeps_its_last_state_with_a_graph_can_be_copied():
    layer = nn.Linear(2, 2)
    layer.state = layer(torch.ones(2))

    copied = copy_with(layer, {id(layer.weight): layer.weight})

    assert copied.weight is layer.weight and copied.bias is not layer.bias
    assert copied.state.equal(layer.state) and not copied.state.requires_grad
