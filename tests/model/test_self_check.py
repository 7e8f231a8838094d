"""Which route a model gets, and that every route gives the model's own log-probs."""

import pytest
import torch

from lit_llm.batch import Example, Tokens
from lit_llm.data.packing import Packer
from lit_llm.model.self_check import choose_route
from tests import plain, tiny

CHATS = [row["messages"] for row in tiny.chats(4)]
LONGEST = max(len(plain.encode(chat)[0]) for chat in CHATS)


def scores(model, route, chats):
    """Each chat's log-probs, from one batch that holds them all."""
    encoded = map(plain.encode, chats)
    examples = [Example((Tokens(ids.int().numpy(), (labels != -100).numpy()),)) for ids, labels in encoded]
    batch = Packer(share=bool(route.kernel), trim=bool(route.kernel)).pack(examples)
    with torch.no_grad(), route.engaged(model):
        log_probs = route.score(model, batch).log_probs
    return [log_probs[batch.owners == number] for number in range(len(chats))]


def checked_route(model):
    """The model's route, once it has given the log-probs of plain transformers."""
    route = choose_route(model.eval(), LONGEST)
    expected = [plain.score(model, chat)[0].item() for chat in CHATS]
    assert [one.sum().item() for one in scores(model, route, CHATS)] == pytest.approx(expected, rel=1e-6)
    return route


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_moe", "bamba", "lfm2", "bloom"])
def test_changing_one_example_leaves_its_neighbours_log_probs_alone(family):
    model = tiny.model(family).eval()
    route = choose_route(model, LONGEST)
    system, question, *rest = CHATS[1]
    changed = [CHATS[0], [system, question | {"content": question["content"] + " and more"}, *rest], *CHATS[2:]]

    before, after = scores(model, route, CHATS), scores(model, route, changed)

    assert not torch.allclose(before.pop(1), after.pop(1), atol=1e-3)
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("limit", [32, 256])
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rotary_scaling_that_follows_a_rows_length_is_packed_only_below_its_limit(kind, limit):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        model = tiny.model("phi3", rope_parameters=rope, original_max_position_embeddings=limit)
        route = checked_route(model)
    else:  # its own forward pass remembers the longest row so far, so there is no one result to compare with
        route = choose_route(tiny.model(rope_parameters=rope, max_position_embeddings=limit), LONGEST)

    assert (route.kernel is None) == (limit < LONGEST)
    assert route.kernel or f"beyond {limit} tokens" in route.reason


def test_attention_in_chunks_longer_than_the_probe_takes_the_plain_path():
    settings = {"attention_chunk_size": 32, "attn_temperature_tuning": False, "intermediate_size_mlp": 48}

    route = checked_route(tiny.model("llama4_text", **tiny.GROUPED, num_local_experts=2, **settings))

    assert route.kernel is None and "chunk" in route.reason


def test_a_window_longer_than_the_probe_is_kept_on_the_fast_path():
    assert checked_route(tiny.model("mistral", sliding_window=30)).kernel


@pytest.mark.parametrize(
    "change", [lambda logits: logits + torch.linspace(0, 1, 264), torch.sin], ids=["bias", "not linear"]
)
def test_a_model_that_changes_its_logits_is_scored_by_its_own(change):
    model = tiny.model()
    model.register_forward_hook(lambda _, __, output: type(output)(logits=change(output.logits)))

    route = checked_route(model)

    assert route.kernel is None and "logits" in route.reason


def test_a_model_that_mixes_tokens_outside_attention_takes_the_plain_path():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 0.01 * output.cumsum(1))

    route = checked_route(model)

    assert route.kernel is None and "packed sequences change its log-probs" in route.reason


def test_a_model_that_ignores_given_positions_takes_the_plain_path():
    model = tiny.model("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, given: torch.arange(given[0].shape[1])[None])

    assert checked_route(model).kernel is None


@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere"])
def test_half_precision_is_not_taken_for_a_fault(family):
    assert choose_route(tiny.model(family), LONGEST, lambda: torch.autocast("cpu", torch.bfloat16)).kernel
    assert choose_route(tiny.model(family).bfloat16(), LONGEST).kernel


def test_the_check_sees_past_dropout_and_leaves_the_model_and_the_random_state_as_they_were():
    model = tiny.model("gpt2", resid_pdrop=0.5).train()
    model.transformer.drop.eval()
    modes, attention = [one.training for one in model.modules()], model.config._attn_implementation
    state = torch.get_rng_state()

    assert choose_route(model, LONGEST).kernel

    assert [one.training for one in model.modules()] == modes
    assert model.config._attn_implementation == attention
    assert torch.get_rng_state().equal(state)
