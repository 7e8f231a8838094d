"""Every chat template that trl carries, checked against `apply_chat_template` one turn at a time."""

import copy
import json
import re

import pytest

from lit_llm.data.chat import ChatTemplate
from lit_llm.data.records import Conversation
from lit_llm.data.tokenize import Encoder
from tests.data.chat.reading import (
    BASE,
    PUBLISHED,
    TOOLS,
    assistant,
    call,
    load,
    result,
    runs,
    sequences,
    system,
    user,
    with_published_template,
)

pytestmark = pytest.mark.exhaustive

ENDS_OF_TURN = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|eot|>", "<|return|>", "<|call|>", "</assistant>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<end_of_turn>", "<turn|>", "<end_of_utterance>"),
    *("<|content_model_end_sampling|>", "<|user|>", "<|observation|>", "<|tool_response>"),
)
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


@pytest.fixture(scope="module", params=PUBLISHED)
def tokenizer(request):
    return with_published_template(load(BASE), request.param)


def as_written(messages):
    return messages


def as_parts(messages):
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def with_string_arguments(messages):
    messages = copy.deepcopy(messages)
    for each in (each for message in messages for each in message.get("tool_calls", ())):
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return messages


def turns_by_transformers(tokenizer, chat, **variables):
    """(message, prompt, text) of each answer, in the first shape of messages that the template takes; or None."""
    for shape in (as_written, as_parts, with_string_arguments):

        def render(count, shape=shape, **options):
            messages = shape(chat.messages[:count])
            return tokenizer.apply_chat_template(messages, chat.tools, tokenize=False, **variables, **options)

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


def with_calls_as_text(chat):
    def as_text(message):
        blocks = [f"<tool_call>\n{json.dumps(one['function'])}\n</tool_call>" for one in message.get("tool_calls", ())]
        fields = {key: value for key, value in message.items() if key != "tool_calls"}
        return fields | {"content": message["content"] + "".join(blocks)}

    return Conversation(list(map(as_text, chat.messages)), chat.tools)


@pytest.mark.parametrize("chat", CHATS.values(), ids=CHATS)
def test_each_answer_is_learned_whole_and_once_after_its_inference_prompt(tokenizer, chat):
    template = ChatTemplate(tokenizer)
    (encoded,) = Encoder(template, 8192).encode([chat])
    said = " ".join(encoded.notes)
    switches = dict.fromkeys(re.findall(r"the template's with (\w+): true", said), True)
    turns = turns_by_transformers(tokenizer, with_calls_as_text(chat) if "as text" in said else chat, **switches)
    if encoded.error:
        assert turns is None
        assert "the chat template refuses this conversation" in encoded.error
        return
    if encoded.dropped:
        _, prompt, _ = turns[-1]
        assert "Tells the forecast" not in prompt or "Result_2" not in prompt
        assert "so the row is dropped; " in said
        return

    answers = {}
    for tokens in sequences(encoded):
        for is_target, start, stop in runs(tokens):
            if is_target:
                words = frozenset(WORD.findall(tokenizer.decode(tokens.ids[start:stop])))
                assert words not in answers
                answers[words] = tokens, start, stop

    for message, prompt, text in turns:
        words = WORD.findall(json.dumps(message).replace("\\n", " "))
        tokens, start, stop = answers.pop(frozenset(words))
        context = tokenizer.decode(tokens.ids[:start])
        answer = tokenizer.decode(tokens.ids[start:stop])
        end = tokenizer.decode(tokens.ids[stop - 1])
        assert end in ENDS_OF_TURN
        assert answer.count(end) == 1
        assert tokens.ids[stop - 1] in template.stop_token_ids

        # White space at the end of the prompt may merge with the answer's first token.
        assert (context + answer).startswith(prompt)
        assert context.rstrip() == prompt.rstrip()

        if not (text.startswith(prompt) and all(word in text for word in words)):
            continue  # the template's own text of the answer is not what the model has to write
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        if end in ("<|user|>", "<|observation|>") and not text.endswith(end):  # the next header ends the turn
            assert tokens.ids[: stop - 1].tolist() == ids
        else:
            assert tokens.ids[:stop].tolist() == ids[:stop]
            assert not WORD.search(tokenizer.decode(ids[stop:]))
    assert not answers
