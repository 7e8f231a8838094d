"""What a row means, once its format is understood and before it is tokenised."""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict


class Message(TypedDict):
    """A turn, in the shape that chat templates read."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    reasoning_content: NotRequired[str]
    # Each is {"type": "function", "function": {"name": ..., "arguments": {...}}}, with an "id" if it had one.
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


@dataclass(frozen=True)
class Conversation:
    """A chat. `unscored` holds the indices of the assistant messages that are outside the loss mask."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    unscored: frozenset[int] = frozenset()
    # For an Alpaca row: its instruction and input, which the last user message holds joined by a blank line.
    instruction: tuple[str, str] | None = None


@dataclass(frozen=True)
class SourceTarget:
    """Two texts that are joined with no template, each with a length limit of its own."""

    source: str
    target: str


@dataclass(frozen=True)
class Document:
    """Raw text, of which every token is a target."""

    text: str


@dataclass(frozen=True)
class Pair:
    """Two whole conversations that begin with the same prompt, whose assistant turns are `unscored` in both."""

    chosen: Conversation
    rejected: Conversation


Record = Conversation | SourceTarget | Document | Pair
