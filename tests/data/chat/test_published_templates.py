"""Every chat template that trl carries, checked against `apply_chat_template` one turn at a time."""

import copy
import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from lit_llm.data.chat import ChatTemplate
from lit_llm.data.records import Conversation
from lit_llm.data.tokenize import Encoder
from tests.data.chat.reading import BASE, TOOLS, assistant, call, load, result, runs, sequences, system, user

pytestmark = pytest.mark.exhaustive

TRL = find_spec("trl")
FILES = sorted((Path(TRL.origin).parent / "chat_templates").glob("*.jinja")) if TRL else []
CONTROL = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant|tool_call|\w+_of_(?:turn|utterance))>"
)
ENDS_OF_TURN = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|eot|>", "<|return|>", "<|call|>", "</assistant>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"),
    *("<|content_model_end_sampling|>", "<|user|>", "<|observation|>", "<|tool_response>"),
)
OPENING = r"(\s|<｜Assistant｜>|</?think>|<\|channel>thought|<channel\|>)*"
# Each text has a word of its own, spelled like this, by which it can be traced.
WORD = re.compile(r"\b[A-Z][a-z]+_\d")
CHATS = {
    "one turn": Conversation([user("Question_1?"), assistant("Answer_1.")]),
    "three turns": Conversation(
        [
            system("System_1"),
            *(user("Question_1?"), assistant("Answer_1.")),
            *(user("Question_2?"), assistant("<b>Answer_2</b>\n\nété 🙂")),
            *(user("Question_3?"), assistant("Answer_3")),
        ]
    ),
    "reasoning": Conversation(
        [
            *(user("Question_1?"), assistant("Answer_1.", reasoning_content="Thought_1")),
            *(user("Question_2?"), assistant("Answer_2.", reasoning_content="Thought_2")),
        ]
    ),
    "tools": Conversation(
        [
            *(user("Question_1?"), call("City_1"), result("Result_1"), assistant("Answer_1.")),
            *(user("Question_2?"), call("City_2", reasoning_content="Thought_2"), result("Result_2")),
            assistant("Answer_2.", reasoning_content="Thought_3"),
        ],
        TOOLS,
    ),
}


@pytest.fixture(scope="module", params=FILES, ids=lambda path: path.stem)
def tokenizer(request):
    tokenizer = copy.deepcopy(load(BASE))
    tokenizer.chat_template = request.param.read_text(encoding="utf-8")
    built_from_roles = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted({*CONTROL.findall(tokenizer.chat_template), *built_from_roles}), special_tokens=True)
    return tokenizer


def as_written(messages):
    return messages


def as_parts(messages):
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def with_string_arguments(messages):
    messages = copy.deepcopy(messages)
    for each in (each for message in messages for each in message.get("tool_calls", ())):
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return messages


def turns_by_transformers(tokenizer, chat):
    """(message, prompt, text) of each answer, in the first shape of messages that the template takes; or None."""
    for shape in (as_written, as_parts, with_string_arguments):

        def render(count, shape=shape, **options):
            return tokenizer.apply_chat_template(shape(chat.messages[:count]), chat.tools, tokenize=False, **options)

        try:
            turns = [
                (message, render(index, add_generation_prompt=True), render(index + 1))
                for index, message in enumerate(chat.messages)
                if message["role"] == "assistant"
            ]
        except Exception:
            continue
        if WORD.findall(turns[-1][0]["content"])[0] in turns[-1][2]:
            return turns
    return None


@pytest.mark.parametrize("chat", CHATS.values(), ids=CHATS)
def test_each_answer_and_its_end_are_targets_once_and_nothing_else_is(tokenizer, chat):
    template = ChatTemplate(tokenizer)
    (encoded,) = Encoder(template, 8192).encode([chat])
    turns = turns_by_transformers(tokenizer, chat)
    if encoded.error:
        assert turns is None
        assert "the chat template refuses this conversation" in encoded.error
        pytest.skip(encoded.error)

    answers = {}
    for tokens in sequences(encoded):
        for is_target, start, stop in runs(tokens):
            if is_target:
                words = tuple(WORD.findall(tokenizer.decode(tokens.ids[start:stop])))
                assert words not in answers
                answers[words] = tokens, start, stop

    for message, prompt, text in turns:
        own = WORD.findall(json.dumps(message).replace("\\n", " "))
        words = tuple(word for word in WORD.findall(text) if word in own)
        assert set(words) == set(own) or encoded.notes
        if not words:
            continue
        tokens, start, stop = answers.pop(words)
        context = tokenizer.decode(tokens.ids[:start])
        answer = tokenizer.decode(tokens.ids[start:stop])
        end = tokenizer.decode(tokens.ids[stop - 1])
        assert end in ENDS_OF_TURN
        assert answer.count(end) == 1
        assert tokens.ids[stop - 1] in template.stop_token_ids

        # The context is the prompt, short of any opening that the answered turn lacks, or of white space that merges.
        assert prompt.startswith(context)
        assert re.fullmatch(OPENING, prompt[len(context) :])
        assert not text.startswith(prompt) or context.rstrip() == prompt.rstrip()

        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        if not text.startswith(context):  # the template rewrites the prompt once it is answered
            assert answer in text
        elif end in ("<|user|>", "<|observation|>") and not text.endswith(end):  # the next header ends the turn
            assert tokens.ids[: stop - 1].tolist() == ids
        else:
            assert tokens.ids[:stop].tolist() == ids[:stop]
            assert not WORD.search(tokenizer.decode(ids[stop:]))
    assert not answers
