"""Which forward pass a model gets, and that each gives the model's own log-probs."""

import pytest
import torch

from lit_llm.batch import Example, Segment, Tokens
from lit_llm.data.packing import Packer
from lit_llm.model import attention, self_check
from lit_llm.model.kernels import cpu_fused
from lit_llm.model.self_check import choose_forward, expected_forward
from lit_llm.model.tree import Tree
from tests import flash, plain, tiny

CHATS = [row["messages"] for row in tiny.chats(4)]
LONGEST = max(len(plain.encode(chat)[0]) for chat in CHATS)


def scores(model, forward, chats):
    """Each chat's log-probs, from one batch that holds them all."""
    encoded = map(plain.encode, chats)
    examples = [Example((Tokens(ids.int().numpy(), (labels != -100).numpy()),)) for ids, labels in encoded]
    batch = Packer(share=bool(forward.kernel), trim=bool(forward.kernel)).pack(examples)
    with torch.no_grad(), forward.patched():
        log_probs = forward.score(batch).log_probs
    return [log_probs[batch.example_ids == number] for number in range(len(chats))]


def checked_forward(model):
    """The model's `Forward`, once it has given the log-probs of plain transformers."""
    forward = choose_forward(model.eval(), LONGEST)
    expected = [plain.score(model, chat)[0].item() for chat in CHATS]
    assert [one.sum().item() for one in scores(model, forward, CHATS)] == pytest.approx(expected, rel=1e-6)
    return forward


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_moe", "bamba", "lfm2", "bloom"])
def test_changing_one_example_leaves_its_neighbours_log_probs_alone(family):
    model = tiny.model(family).eval()
    forward = choose_forward(model, LONGEST)
    system, question, *rest = CHATS[1]
    changed = [CHATS[0], [system, question | {"content": question["content"] + " and more"}, *rest], *CHATS[2:]]

    before = scores(model, forward, CHATS)
    after = scores(model, forward, changed)

    assert not torch.allclose(before.pop(1), after.pop(1), atol=1e-3)
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("limit", [32, 256])
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rotary_scaling_that_follows_a_rows_length_is_packed_only_below_its_limit(kind, limit):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        model = tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=limit)
        forward = checked_forward(model)
    else:  # its own forward pass remembers the longest row so far, so there is no one result to compare with
        forward = choose_forward(tiny.model(rope_parameters=rope, max_position_embeddings=limit), LONGEST)

    assert (forward.kernel is None) == (limit < LONGEST)
    assert forward.kernel or f"beyond {limit} tokens" in forward.reason


def test_attention_in_chunks_longer_than_the_probe_takes_the_plain_path():
    settings = {"attention_chunk_size": 32, "attn_temperature_tuning": False, "intermediate_size_mlp": 48}

    forward = checked_forward(tiny.model("llama4_text", **tiny.GROUPED, num_local_experts=2, **settings))

    assert forward.kernel is None and "chunk" in forward.reason


def test_a_window_longer_than_the_probe_is_kept_on_the_fast_path():
    assert checked_forward(tiny.model("mistral", sliding_window=30)).kernel


@pytest.mark.parametrize(
    "change", [lambda logits: logits + torch.linspace(0, 1, 264), torch.sin], ids=["bias", "not linear"]
)
def test_a_model_that_changes_its_logits_gives_log_probs_from_its_own_logits(change):
    model = tiny.model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=change(output.logits)))

    forward = checked_forward(model)

    assert forward.kernel is None and "logits" in forward.reason


def test_a_model_that_mixes_tokens_outside_attention_takes_the_plain_path():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 0.01 * output.cumsum(1))

    forward = checked_forward(model)

    assert forward.kernel is None and "log-probs are off" in forward.reason


def test_a_model_that_ignores_given_positions_takes_the_plain_path():
    model = tiny.model("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, given: torch.arange(given[0].shape[1])[None])

    assert checked_forward(model).kernel is None


@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere"])
def test_half_precision_is_not_taken_for_an_error(family):
    assert choose_forward(tiny.model(family), LONGEST, lambda: torch.autocast("cpu", torch.bfloat16)).kernel
    assert choose_forward(tiny.model(family).bfloat16(), LONGEST).kernel


def test_the_check_sees_past_dropout_and_leaves_the_model_and_the_random_state_as_they_were():
    model = tiny.model("gpt2", resid_pdrop=0.5).train()
    model.transformer.drop.eval()
    modes = [one.training for one in model.modules()]
    attention = model.config._attn_implementation
    state = torch.get_rng_state()

    assert choose_forward(model, LONGEST).kernel

    assert [one.training for one in model.modules()] == modes
    assert model.config._attn_implementation == attention
    assert torch.get_rng_state().equal(state)
    assert all(weight.grad is None for weight in model.parameters())


def loud_in_bf16():
    """Like Pythia, it has logits so large that bf16's rounding moves a log-prob by whole nats."""
    model = tiny.model()
    model.lm_head = torch.nn.Linear(model.config.hidden_size, model.config.vocab_size)
    torch.nn.init.constant_(model.lm_head.bias, 800)
    return model.bfloat16()


WRONG_MASKS = {
    "sees a sibling": (lambda old: [*old[:3], old[3]._replace(parent=2)], "should hide"),
    "sees another sequence": (lambda old: [old[0], old[1]._replace(parent=0), *old[2:]], "should hide"),
    "sees no ancestor": (lambda old: [one._replace(parent=-1) for one in old], "does not see all"),
    "sees everything": (lambda old: [Segment(0, old[-1].end, -1)], "should hide"),
}


@pytest.mark.parametrize("case", WRONG_MASKS)
def test_a_wrong_mask_is_caught_in_bf16_however_large_the_logits(case, monkeypatch):
    change, reason = WRONG_MASKS[case]
    assert choose_forward(loud_in_bf16(), LONGEST).kernel
    monkeypatch.setattr("lit_llm.model.forward.Tree", lambda old, *rest: Tree(tuple(change(old)), *rest))

    forward = choose_forward(loud_in_bf16(), LONGEST)

    assert forward.kernel is None
    (line,) = forward.fallbacks
    assert "plain path" in line and reason in line


def test_a_window_that_is_off_by_one_is_caught_though_the_probe_is_shorter(monkeypatch):
    calls = attention.cpu_calls
    monkeypatch.setattr(attention, "cpu_calls", lambda tree, window: calls(tree, window and window + 1))

    forward = choose_forward(tiny.model("mistral", sliding_window=4096).bfloat16(), LONGEST)

    assert "attention's output is off" in forward.reason


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    kernels = self_check._attention_kernels
    monkeypatch.setattr(self_check, "_attention_kernels", lambda wanted, _, in_half: kernels(wanted, "cuda", in_half))


def fails(*_, **__):
    raise RuntimeError("no kernel image is available\nfor this device")


def loses_key_gradients(*arguments, **options):
    d_query, d_key, d_value = flash.backward(*arguments, **options)
    return d_query, d_key / 2, d_value


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_sound_flash_kernel_is_taken_without_a_word():
    with flash.fake_kernels():
        forward = choose_forward(loud_in_bf16(), LONGEST)

    assert forward.kernel == "varlen"
    assert forward.fallbacks == ()


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("kernels", "reason"),
    [
        ({"forward": fails}, "no kernel image is available"),
        ({"backward": fails}, "no kernel image is available"),
        ({"backward": loses_key_gradients}, "attention's gradient is off by 50%"),
    ],
)
def test_a_flash_kernel_that_fails_either_way_gives_way_with_one_line(kernels, reason):
    with flash.fake_kernels(**kernels):
        forward = choose_forward(loud_in_bf16(), LONGEST)

    assert forward.kernel == "sdpa"
    (line,) = forward.fallbacks
    assert "block by block" in line and reason in line and "\n" not in line


@pytest.mark.usefixtures("as_on_a_gpu")
def test_running_out_of_memory_is_not_taken_for_an_error_of_the_kernel():
    def has_no_room(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with flash.fake_kernels(forward=has_no_room), pytest.raises(torch.OutOfMemoryError):
        choose_forward(loud_in_bf16(), LONGEST)


def test_fused_kernels_with_a_wrong_gradient_give_way_with_one_line(monkeypatch):
    backward = cpu_fused.SwiGLU.backward
    monkeypatch.setattr(cpu_fused.SwiGLU, "backward", lambda *given: backward(*given)[::-1])

    forward = choose_forward(tiny.model(), LONGEST)

    assert forward.kernel and forward.fusing is None
    (line,) = forward.fallbacks
    assert "without fused kernels" in line and "gradients are off" in line


@pytest.mark.parametrize(
    ("family", "settings", "dtype", "reason"),
    [
        ("gemma2", {}, torch.bfloat16, "no soft cap"),
        ("llama", {"attention_dropout": 0.1}, torch.bfloat16, "attention dropout"),
        ("llama", {}, torch.float32, "16-bit precision"),
        ("jamba", {}, torch.bfloat16, "recurrent"),
    ],
)
def test_a_slower_path_on_a_gpu_is_foreseen_with_its_reason(family, settings, dtype, reason):
    forward = expected_forward(tiny.model(family, **settings), LONGEST, "cuda", dtype, kernels="plain")

    (line,) = forward.fallbacks
    assert reason in line
