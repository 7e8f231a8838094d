import copy
import datetime
import json
import pickle
from pathlib import Path

import pytest

from lit_llm.data.chat import ChatTemplate
from lit_llm.data.records import Conversation
from lit_llm.data.tokenize import Encoder
from lit_llm.errors import UserError
from tests.data.chat.reading import (
    BASE,
    INSTRUCT,
    TOOLS,
    assistant,
    chat,
    encode,
    load,
    sequences,
    shown,
    small,
    system,
    user,
)

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
JINJA = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."


def test_the_tokenizers_own_template_is_used_unedited():
    template = ChatTemplate(load(INSTRUCT))
    assert (template.name, template.is_own, template.uses_date) == ("the model's own", True, False)
    assert template.text == load(INSTRUCT).chat_template
    assert template.stop_token_ids == [2]
    assert template.special_token_ids == [1, 2]


def test_a_choice_leaves_the_tokenizer_alone():
    template = ChatTemplate(load(BASE), "chatml")
    assert (template.name, template.is_own, template.stop_token_ids) == ("chatml", False, [2])
    assert load(BASE).chat_template is None
    assert load(BASE).eos_token == "<|endoftext|>"


@pytest.mark.parametrize("name, text", [("mine.jinja", JINJA), ("config.json", json.dumps({"chat_template": JINJA}))])
def test_a_template_is_read_from_a_file(name, text):
    Path(name).write_text(text, encoding="utf-8-sig")
    template = ChatTemplate(small(), name)
    assert (template.name, template.text) == (name, JINJA)


@pytest.mark.parametrize(
    "choice, kwargs, message",
    [
        ("chat_ml", {}, "not one of alpaca, chatml, vicuna_v1, none"),
        ("notes.txt", {}, "notes.txt holds no chat template"),
        ("\n{% for m in messages %}", {}, "line 2: this is not valid Jinja"),
        ("chatml", {"enable_thinking": False}, "'enable_thinking', which the chat template .chatml. never reads"),
        ("chatml", {"messages": []}, "cannot set 'messages'"),
    ],
)
def test_a_bad_choice_is_refused(choice, kwargs, message):
    Path("notes.txt").write_text("plain words")
    with pytest.raises(UserError, match=message):
        ChatTemplate(small(), choice, kwargs)


@pytest.mark.parametrize(
    "instruction, prompt",
    [
        (("Add.", ""), ALPACA.format("") + "\n\n### Instruction:\nAdd."),
        (
            ("Add.", "1, 2"),
            ALPACA.format(", paired with an input that provides further context")
            + "\n\n### Instruction:\nAdd.\n\n### Input:\n1, 2",
        ),
    ],
)
def test_a_base_model_gets_the_stanford_prompt_for_alpaca_rows(instruction, prompt):
    encoded = encode(load(BASE), chat("\n\n".join(filter(None, instruction)), "3", instruction=instruction))
    assert shown(load(BASE), encoded) == [prompt + "\n\n### Response:\n«3<|endoftext|>»"]
    assert encoded.notes == ()


def test_a_chat_model_gets_alpaca_rows_as_a_chat():
    (text,) = shown(load(INSTRUCT), encode(load(INSTRUCT), chat("Add.\n\n1, 2", "3", instruction=("Add.", "1, 2"))))
    assert text.endswith("user\nAdd.\n\n1, 2<|im_end|>\n<|im_start|>assistant\n«3<|im_end|>»\n")


def test_other_chats_fall_back_on_alpaca_with_a_note():
    encoded = encode(small(), chat("Q", "A"))
    assert shown(small(), encoded) == [ALPACA.format("") + "\n\n### Instruction:\nQ\n\n### Response:\n«A</s>»"]
    assert encoded.notes == ("the model has no chat template, so the alpaca template is used",)


def test_vicuna_is_written_as_it_was_trained():
    assert shown(small(), encode(small(), chat("Q", "A", "R", "B"), "vicuna_v1")) == [
        "<s>A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
        "detailed, and polite answers to the user's questions. USER: Q ASSISTANT:« A</s>»USER: R ASSISTANT:« B</s>»"
    ]


@pytest.mark.parametrize("bos, text", [(False, "Q«A</s>»"), (True, "<s>Q«A</s>»")])
def test_none_joins_the_texts_bare_after_any_bos(bos, text):
    assert shown(small(bos), encode(small(bos), chat("Q", "A"), "none")) == [text]


@pytest.mark.parametrize("choice", ["alpaca", "chatml", "vicuna_v1", "none"])
def test_the_exported_text_reproduces_the_trained_prompt(choice):
    template = ChatTemplate(small(bos=True), choice)
    messages = [system("S"), user("Q")]
    prompt = small(bos=True).apply_chat_template(messages, chat_template=template.text, add_generation_prompt=True)
    (tokens,) = sequences(Encoder(template, 999).encode([Conversation([*messages, assistant("A")])])[0])
    assert tokens.ids[: tokens.loss_mask.argmax()].tolist() == prompt["input_ids"] == template.prompt_ids(messages)


def test_kwargs_become_defaults_that_a_caller_can_still_override():
    jinja = "\n {{ mood }}{{ eos_token }}"
    kwargs = {"mood": {"it's": ['"%}\n\\é🙂', 1.5, None, True]}, "eos_token": "END"}
    text = ChatTemplate(small(), jinja, kwargs).text

    def render(template, **options):
        return small().apply_chat_template([user("Q")], chat_template=template, tokenize=False, **options)

    assert render(text) == render(jinja, **kwargs)
    assert render(text, mood="calm") == "\n calmEND"


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_tokenizer_with_a_template_for_tools_uses_it_for_tools(tools):
    tokenizer = copy.deepcopy(small())
    tokenizer.chat_template = {"default": JINJA + ".\n", "tool_use": "{{ tools | length }}" + JINJA + "\n"}
    record = chat("Q", "A", tools=tools)
    (tokens,) = sequences(encode(tokenizer, record))
    assert tokens.ids.tolist() == tokenizer.apply_chat_template(record.messages, tools)["input_ids"]


def test_a_template_can_be_sent_to_another_process():
    template = ChatTemplate(small(), "chatml")
    expected = template.prompt_ids([user("Q")])
    assert pickle.loads(pickle.dumps(template)).prompt_ids([user("Q")]) == expected


@pytest.mark.parametrize("thinking, opening", [(True, ""), (False, "<think>\n\n</think>\n")])
def test_smollm3_is_a_target_after_its_header_on_a_pinned_date(thinking, opening):
    tokenizer = load(SMOLLM3)
    template = ChatTemplate(tokenizer, kwargs={"enable_thinking": thinking}, date=datetime.date(2025, 7, 8))
    record = chat("Bonjour", "Salut !", "Ça va ?", "Oui.")
    (encoded,) = Encoder(template, 999).encode([record])

    today = tokenizer.apply_chat_template(record.messages, enable_thinking=thinking, tokenize=False)
    assert today == tokenizer.apply_chat_template(record.messages, chat_template=template.text, tokenize=False)
    date = today.partition("Today Date: ")[2].partition("\n")[0]
    assert sequences(encoded)[0].ids.tolist() == tokenizer.encode(today.replace(date, "08 July 2025"))
    (text,) = shown(tokenizer, encoded)
    assert text.count("«") == 2
    assert text.endswith(
        f"Bonjour<|im_end|>\n<|im_start|>assistant\n{opening}«Salut !<|im_end|>»\n"
        f"<|im_start|>user\nÇa va ?<|im_end|>\n<|im_start|>assistant\n{opening}«Oui.<|im_end|>»\n"
    )
    assert template.uses_date
    assert tokenizer.convert_ids_to_tokens(template.stop_token_ids) == ["<|im_end|>"]
    assert encoded.notes == ()
