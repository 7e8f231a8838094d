import random

import pytest
import torch

from lit_llm.inference.batching import BatchGenerator
from lit_llm.inference.sampling import Decoding, Sampling
from tests import tiny
from tests.running import rarely

TOKENIZER = tiny.tokenizer()
STOPS = list(range(0, 264, 9))  # so many that a random model's answers end at different lengths
PREFIX = list(range(100, 120))


def drawn(count, prefix=PREFIX):
    draw = random.Random(0)
    return [prefix + draw.choices(range(256), k=draw.randint(1, 9)) for _ in range(count)]


def alone(model, prompt, most, **settings):
    ids = torch.tensor([prompt])
    stops = [*STOPS, 256]
    new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, eos_token_id=stops, **settings)
    *said, last = new[0, len(prompt) :].tolist()
    return (TOKENIZER.decode(said), True) if last in stops else (TOKENIZER.decode([*said, last]), False)


def in_batches(model, prompts, decoding):
    return [answer for _, answer in sorted(BatchGenerator(model, TOKENIZER, prompts, STOPS, decoding))]


USUAL = ("llama", "gpt2", "mistral", "lfm2", "bloom")


@pytest.mark.parametrize("family", [name if name in USUAL else rarely(name) for name in tiny.FAMILIES])
def test_each_answer_is_that_of_plain_transformers_on_the_row_alone(family):
    model = tiny.model(family).eval()
    prompts = drawn(9)
    expected = [alone(model, prompt, 8) for prompt in prompts]

    for size in (1, 4, 32):
        assert in_batches(model, prompts, Decoding(8, batch_size=size)) == expected
    assert len({len(text) for text, _ in expected}) > 1


@pytest.mark.parametrize("prefix", [PREFIX, []], ids=["shared", "unshared"])
@pytest.mark.parametrize("setting", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}], ids=str)
def test_the_model_s_generation_config_holds_and_sees_no_padding(setting, prefix):
    model = tiny.model().eval()
    model.generation_config.update(**setting)
    prompts = drawn(6, prefix)

    assert in_batches(model, prompts, Decoding(8)) == [alone(model, prompt, 8) for prompt in prompts]


def test_each_answer_ends_where_its_own_row_fills_the_context():
    model = tiny.model("gpt2", max_position_embeddings=31).eval()
    prompts = drawn(6)

    assert in_batches(model, prompts, Decoding(8)) == [alone(model, one, min(8, 31 - len(one))) for one in prompts]


def test_the_prefix_is_computed_once_and_a_finished_row_no_further():
    model = tiny.model().eval()
    prompts = [[*PREFIX, number] for number in range(1, 9)]
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))

    in_batches(model, prompts, Decoding(12, batch_size=4))

    assert shapes[0] == (1, len(PREFIX))
    assert {width for _, width in shapes[1:]} == {1}
    assert {rows for rows, _ in shapes[1:]} > {4}


def test_sampling_one_row_draws_what_plain_transformers_draws():
    model = tiny.model().eval()
    (prompt,) = drawn(1)
    torch.manual_seed(3)
    expected = alone(model, prompt, 8, do_sample=True, temperature=0.8, top_k=20)

    torch.manual_seed(3)

    assert in_batches(model, [prompt], Decoding(8, Sampling(temperature=0.8, top_k=20))) == [expected]
