"""Builds chats, and reads examples back as text with «the targets» marked."""

import copy
import re
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from lit_llm.data.chat import ChatTemplate
from lit_llm.data.records import Conversation
from lit_llm.data.tokenize import Encoder

BASE = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"

TRL = find_spec("trl")
PUBLISHED = {path.stem: path for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))} if TRL else {}
CONTROL = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant|tool_call|\w+_of_(?:turn|utterance))>"
)

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tells the forecast",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where"}},
                "required": ["city"],
            },
        },
    }
]


@cache
def load(name):
    """Shared between tests, so copy it before changing it."""
    return AutoTokenizer.from_pretrained(name)


@cache
def small(bos=False):
    """One token a byte, so that lengths can be counted by eye, and one for each role. `bos` makes it add BOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<user>", "<assistant>", "<tool>", "<end>"])
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(alphabet))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def with_published_template(tokenizer, name):
    """A copy of `tokenizer` with one of the templates that trl carries, and a token for each of its tags."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = PUBLISHED[name].read_text(encoding="utf-8")
    built_from_roles = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted({*CONTROL.findall(tokenizer.chat_template), *built_from_roles}), special_tokens=True)
    return tokenizer


@cache
def published(name):
    return with_published_template(small(), name)


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(city, content="", **fields):
    function = {"name": "weather", "arguments": {"city": city}}
    return assistant(content, tool_calls=[{"type": "function", "id": "call12345", "function": function}], **fields)


def result(content):
    return {"role": "tool", "content": content, "name": "weather", "tool_call_id": "call12345"}


def chat(*texts, **fields):
    """The user and the assistant in turn."""
    return Conversation([(user, assistant)[index % 2](text) for index, text in enumerate(texts)], **fields)


def encode(tokenizer, record, template=None, max_length=4096, **settings):
    return Encoder(ChatTemplate(tokenizer, template), max_length, **settings).encode([record])[0]


def sequences(encoded):
    return [tokens for example in encoded.examples for tokens in example.sequences]


def runs(tokens):
    """(is_target, start, stop) of each run of equal values in the loss mask."""
    for is_target, places in groupby(range(len(tokens.ids)), key=tokens.loss_mask.__getitem__):
        first, *rest = places
        yield is_target, first, first + len(rest) + 1


def shown(tokenizer, encoded):
    return [
        "".join(
            ("«{}»" if is_target else "{}").format(tokenizer.decode(tokens.ids[start:stop]))
            for is_target, start, stop in runs(tokens)
        )
        for tokens in sequences(encoded)
    ]
