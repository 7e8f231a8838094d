import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from lit_llm.batch import Segment
from lit_llm.errors import UserError
from lit_llm.forecast.costs import Cost
from lit_llm.forecast.gpus import GPUS, gpu_named, nominal_memory
from lit_llm.forecast.meter import Meter
from lit_llm.model.attention import attend
from lit_llm.model.kernels.liger_fakes import LigerSiLUMulFunction
from lit_llm.model.tree import AttentionSpec, Tree


def meter():
    return Meter(FakeTensorMode(allow_non_fake_inputs=True))


def test_an_h100_takes_a_second_for_each_of_its_assumed_rates():
    h100 = gpu_named("H100")

    assert Cost("mm", 0, 800 * 10**12).seconds(h100) == pytest.approx(1)
    assert Cost("attention", 0, 300 * 10**12, "flash").seconds(h100) == pytest.approx(1)
    assert Cost("add", 3 * 10**12).seconds(h100) == pytest.approx(1)
    assert Cost("mm", 6 * 10**12, 800 * 10**12).seconds(h100) == pytest.approx(2)


def test_other_gpus_scale_by_their_data_sheets():
    matmul = Cost("mm", 0, 800 * 10**12)
    copy = Cost("add", 3 * 10**12)

    assert matmul.seconds(gpu_named("a100")) == pytest.approx(989 / 312)
    assert matmul.seconds(gpu_named("H200")) == pytest.approx(1)
    assert copy.seconds(gpu_named("H200")) == pytest.approx(3.35 / 4.8)


def test_an_unknown_gpu_gets_the_list_of_known_ones():
    with pytest.raises(UserError) as error:
        gpu_named("H1000")

    assert all(gpu.name in str(error.value) for gpu in GPUS)
    assert gpu_named("rtx 4090").name == "RTX4090"


@pytest.mark.parametrize(("mebibytes", "gigabytes"), [(81559, 80), (143771, 141), (22731, 24), (16384, 17.18)])
def test_a_gpu_counts_as_its_data_sheet_s_size_if_that_is_known(mebibytes, gigabytes):
    assert nominal_memory(mebibytes * 2**20) / 1e9 == pytest.approx(gigabytes, abs=0.01)


def test_kernels_are_charged_for_what_they_read_and_write():
    with meter() as counted:
        x = torch.empty(10, 20, dtype=torch.bfloat16)
        weight = torch.empty(30, 20, dtype=torch.bfloat16)
        y = x @ weight.T
        y.view(-1).add_(1)
        weight.index_select(0, torch.tensor([1, 2]))
        LigerSiLUMulFunction.apply(y, y)

    assert [(cost.operator, cost.flops, cost.bytes) for cost in counted.costs] == [
        ("mm", 2 * 10 * 20 * 30, 2 * (200 + 600 + 300)),
        ("add_", 0, 2 * (300 + 300)),
        ("index_select", 0, 2 * 8 + 2 * (40 + 40)),
        ("fused_kernel", 0, 2 * 3 * 300),
    ]


def test_memory_is_counted_until_its_last_view_goes():
    with meter() as counted:
        view = torch.zeros(1000)[:10]
        view.add_(torch.ones(10))
        while_viewed = counted.live
        del view

    assert (while_viewed, counted.peak, counted.live) == (4000, 4040, 0)


@pytest.mark.parametrize("seed", range(12))
def test_flash_attention_is_charged_for_the_pairs_that_a_tree_s_mask_allows(seed):
    draw = random.Random(seed)
    window = draw.choice([None, 3, 9])
    segments = []
    depths = []  # for each token, how many keys precede it in its sequence
    path = []
    for number in range(draw.randint(1, 9)):
        path = path[: draw.randint(0, len(path))]
        before = sum(segments[ancestor].end - segments[ancestor].start for ancestor in path)
        length = draw.randint(1, 8)
        segments.append(Segment(len(depths), len(depths) + length, path[-1] if path else -1))
        depths += range(before, before + length)
        path.append(number)
    pairs = sum(min(depth + 1, window or 1000) for depth in depths)
    spec = AttentionSpec(4, 2, 16, 16, torch.bfloat16, 0.25, window)

    with meter() as counted:
        inputs = [torch.empty(len(depths), heads, 16, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)]
        attend(*inputs, None, Tree(tuple(segments), torch.device("cpu"), "varlen"), spec).sum().backward()

    assert sum(cost.flops for cost in counted.costs) == (2 + 5) * 2 * pairs * 4 * 16
