from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from lit_llm import Full, LoRA, Rotation, SFTModule
from lit_llm.forecast import meter
from lit_llm.forecast.activations import Activations
from lit_llm.forecast.synthetic import synthetic_batch
from lit_llm.forecast.tracing import Tracer
from lit_llm.model.flops import training_flops
from lit_llm.model.kernels import cpu_matmul
from lit_llm.model.layers import checkpoint_layers
from lit_llm.model.self_check import choose_forward
from lit_llm.trainer_settings import TrainerSettings
from tests import tiny

WIDER = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4}


def tracer(model, tuning=None, device="cuda", precision="bf16-mixed", **settings):
    source = SFTModule(model, tokenizer=tiny.tokenizer()).source
    return Tracer(source, tuning or Full(), TrainerSettings(device, 1, precision, 1.0, False), longest=100, **settings)


def train_on(batch, model, forward):
    with forward.patched():
        forward.score(batch, summed=True).log_probs.backward()


def peak_of_real_allocations(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tuning", "checkpointing"),
    [("llama", Full(), 0), ("llama", Full(), 1), ("llama", LoRA(), 0), ("gpt_neox", Full(), 0), ("bloom", Full(), 0)],
    ids=["full", "checkpointed", "lora", "neox", "plain"],
)
def test_a_trace_has_the_peak_and_the_matmuls_of_the_real_pass(family, tuning, checkpointing, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "prefers_onednn", lambda: False)  # torch's FLOP counter does not know it
    traced = tracer(tiny.model(family, **WIDER), tuning, "cpu", "32-true", checkpointing=checkpointing)
    model = tuning.apply(tiny.model(family, **WIDER), []).train()
    checkpoint_layers(model, checkpointing, family)
    forward = choose_forward(model, 100)
    batch = synthetic_batch([40, 90, 90, 90, 90], is_tree=forward.supports_trees)
    train_on(batch, model, forward)
    with FlopCounterMode(display=False) as real:
        train_on(batch, model, forward)

    trace = traced.trace(batch)

    assert traced.forward.supports_trees == forward.supports_trees
    assert trace.peak == pytest.approx(peak_of_real_allocations(lambda: train_on(batch, model, forward)), rel=0.03)
    matmuls = sum(cost.flops for cost in trace.costs if cost.operator in ("mm", "bmm", "addmm", "baddbmm"))
    assert matmuls == real.get_total_flops()


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_is_traced_on_the_path_that_the_self_check_finds(family):
    activations = Activations(tracer(tiny.model(family)))

    small = activations.of(200)
    large = activations.of(400)

    assert activations.why_rough is None
    assert activations.tracer.forward.supports_trees == (family in tiny.FAST_FAMILIES)
    assert large.saved == pytest.approx(2 * small.saved, rel=0.1)
    assert small.working_weights == 2 * tiny.model(family).num_parameters()


@pytest.mark.parametrize(
    "tuning", [LoRA(quantize="int4"), LoRA(quantize="int8"), Rotation(quantize_inactive=True, masters_folder="masters")]
)
def test_a_quantised_weight_is_charged_for_being_unpacked(tuning):
    trace = tracer(tiny.model(**WIDER), tuning).trace(synthetic_batch([50]))

    assert any("dequant" in cost.operator for cost in trace.costs)
    assert not Path("masters").exists()


@pytest.mark.slow
def test_a_sliced_table_never_has_a_whole_gradient_and_its_matmuls_are_counted():
    model = tiny.model(vocab_size=20_000, **WIDER)
    table = model.get_input_embeddings().weight
    batch = synthetic_batch([8])
    sliced = tracer(model, Rotation(), device="cpu", precision="32-true")
    whole = tracer(model, Rotation(every_n_steps=1), device="cpu", precision="32-true")

    assert sliced.trace(batch, is_first=True).peak < table.nbytes / 2 < whole.trace(batch, is_first=True).peak / 2
    (share,) = set(sliced.active_set.sliced_shares().values())
    counted = training_flops(sliced.model, [batch], sliced=sliced.active_set.sliced_shares())
    assert 0 < share * table.numel() <= model.num_parameters() / 4
    own_logits = 2 * table.numel()  # the model's forward pass ends with those of one token
    assert counted + own_logits == pytest.approx(sum(cost.flops for cost in sliced.trace(batch).costs), rel=0.002)


@pytest.mark.filterwarnings("error:Accessing the data pointer of FakeTensor")
def test_an_excerpt_of_a_checkpointed_model_copies_no_slice():
    assert tracer(tiny.model(), Rotation(), checkpointing=1).forward.supports_trees


def test_the_plain_path_s_rows_add_up_as_in_a_trace_of_them_all():
    traced = tracer(tiny.model("bloom", **WIDER))

    estimate = Activations(traced).of(800)

    assert estimate.saved == pytest.approx(traced.trace(synthetic_batch([100] * 8)).activations, rel=0.01)


def test_a_model_that_reads_its_tensors_values_gets_a_rough_estimate_and_a_reason(monkeypatch):
    model = tiny.model()
    norm = type(model.model.norm)
    monkeypatch.setattr(norm, "forward", lambda self, x: x * self.weight / x.abs().max().item())
    activations = Activations(tracer(model, kernels="plain"))

    assert activations.of(400).saved == 2 * activations.of(200).saved > 0
    assert "_local_scalar_dense" in activations.why_rough


def test_tracing_leaves_the_random_state_alone():
    traced = tracer(tiny.model("gpt2", resid_pdrop=0.1), LoRA(dropout=0.1))
    before = torch.get_rng_state()

    traced.trace(synthetic_batch([20]))

    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("checkpointing", [0, 2])
def test_cuda_keeps_a_layer_norm_s_input_in_fp32_where_a_cpu_does_not(checkpointing):
    model = tiny.model("gpt_neox", **WIDER)
    batch = synthetic_batch([100])

    on_cuda = tracer(model, checkpointing=checkpointing, attention="plain").trace(batch)
    on_cpu = tracer(model, device="cpu", checkpointing=checkpointing, attention="plain").trace(batch)

    norms = 2 * (2 if checkpointing else 4)
    assert on_cuda.activations - on_cpu.activations >= norms * 100 * 64 * 2


def test_a_trace_that_would_take_too_long_gives_way_to_the_rough_estimate(monkeypatch):
    monkeypatch.setattr(meter, "_MAX_KERNELS", 1000)
    activations = Activations(tracer(tiny.model("mamba")))

    assert activations.of(100).peak > 0
    assert "more than 1,000 kernels" in activations.why_rough
