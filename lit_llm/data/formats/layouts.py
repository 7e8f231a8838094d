"""The table of formats: the columns of each, the names that they go by, and the function that reads them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_llm.data.formats import pairs, supervised
from lit_llm.data.formats.cells import fold
from lit_llm.data.formats.messages import Roles, find_messages, role_of
from lit_llm.data.records import Record

Slots = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Layout:
    """One way in which a format's columns are named.

    Attributes:
        name: The format.
        read: Takes the roles, the required cells in order and the optional ones by name.
        required: The format's own name for each column, and the folded names that are taken for it.
        optional: Likewise, for the columns that a row may lack.
        suits: Where names do not tell formats apart: whether a row's values, by the format's names, look like it.
        together: Optional columns without which these names are not taken for this format.
    """

    name: str
    read: Callable[..., Record]
    required: Slots
    optional: Slots = field(default_factory=dict)
    suits: Callable[[Mapping[str, Any], Roles], bool] = lambda values, roles: True
    together: tuple[str, ...] = ()

    @property
    def slots(self) -> Slots:
        return {**self.required, **self.optional}


def _has_from_keys(values: Mapping[str, Any], roles: Roles) -> bool:
    messages = find_messages(values["conversations"], roles) or []
    return any(isinstance(message, dict) and "from" in map(fold, message) for message in messages)


def _are_texts(values: Mapping[str, Any], roles: Roles) -> bool:
    names = ("source", "target", "instruction", "output")
    return all(find_messages(values.get(name), roles) is None for name in names)


def _are_transcripts(values: Mapping[str, Any], roles: Roles) -> bool:
    return pairs.is_transcript(values["chosen"]) or pairs.is_transcript(values.get("prompt"))


def _are_messages(values: Mapping[str, Any], roles: Roles) -> bool:
    return bool(find_messages(values["chosen"], roles))


def _are_answers_alone(values: Mapping[str, Any], roles: Roles) -> bool:
    """UltraFeedback's sides are whole conversations, and its `messages` is a copy of one, not their prompt."""
    messages = find_messages(values["chosen"], roles)
    return not messages or role_of(messages[0], roles) not in ("system", "developer", "user")


CHAT = ("messages", "conversations", "conversation", "chat")
PROMPT = ("prompt", "question", "query", "problem", "instruction", "input", "user", "human")
ANSWER = ("completion", "response", "answer", "output", "solution", "reply", "assistant")
SIDES = {
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "dispreferred", "non_preferred_output"),
}
_SYSTEM = {"system": ("system", "system_prompt", "system_message")}
_SETTING = {**_SYSTEM, "tools": ("tools", "functions")}
_EARLIER = {"history": ("history",), **_SETTING}
_ALPACA = {"input": ("input", "context"), **_EARLIER}
_QUESTION = ("question", "query")

# Of the layouts that would read the very same columns, the first that suits the values is taken.
SUPERVISED = (
    Layout("sharegpt", supervised.read_chat, {"conversations": CHAT}, _SETTING, _has_from_keys),
    Layout("messages", supervised.read_chat, {"messages": CHAT}, _SETTING),
    Layout("alpaca", supervised.read_alpaca, {"instruction": ("instruction",), "output": ANSWER}, _ALPACA, _are_texts),
    Layout(
        "alpaca", supervised.read_alpaca, {"instruction": _QUESTION, "output": ANSWER}, _ALPACA, _are_texts, ("input",)
    ),
    # These names count only in pairs, since a lone "source" usually says where a row came from.
    *(
        Layout("source_target", supervised.read_source_target, {"source": source, "target": target}, {}, _are_texts)
        for source, target in [
            (("source", "src"), ("target", "tgt")),
            (("input", "inputs", "input_text"), ("output", "outputs", "output_text", "target", "targets")),
        ]
    ),
    Layout("prompt_completion", supervised.read_prompt_completion, {"prompt": PROMPT, "completion": ANSWER}, _EARLIER),
    Layout("text", supervised.read_document, {"text": ("text", "content", "document")}),
)
PAIRED = (
    Layout("hh", pairs.read_transcripts, SIDES, {"prompt": PROMPT, **_SYSTEM}, _are_transcripts),
    Layout("sharegpt_pairs", pairs.read_sharegpt_pair, {"conversations": CHAT, **SIDES}, _SETTING, _are_answers_alone),
    Layout("alpaca_pairs", pairs.read_alpaca_pair, {"instruction": ("instruction",), **SIDES}, _ALPACA, _are_texts),
    Layout(
        "alpaca_pairs", pairs.read_alpaca_pair, {"instruction": _QUESTION, **SIDES}, _ALPACA, _are_texts, ("input",)
    ),
    Layout("orca", pairs.read_preference, {"question": ("question",), **SIDES}, _EARLIER),
    Layout("preference", pairs.read_preference, {"prompt": PROMPT, **SIDES}, _EARLIER),
    Layout("implicit_preference", pairs.read_implicit_pair, SIDES, _SETTING, _are_messages),
)
