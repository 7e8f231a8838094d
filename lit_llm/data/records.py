"""What a row means, once its format is understood and before it is tokenised."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict


class Message(TypedDict):
    """A turn, in the shape that chat templates read."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    reasoning_content: NotRequired[str]
    # Each is {"type": "function", "function": {"name": ..., "arguments": {...}}}, with an "id" if it had one.
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


class MaskedSpan(NamedTuple):
    """`text[start:end]` is outside the loss mask, where `text` is the whole of an answer's content or reasoning."""

    text: str
    start: int
    end: int


@dataclass(frozen=True)
class Conversation:
    """A chat. `unscored` holds the indices of the assistant messages that are outside the loss mask."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    unscored: frozenset[int] = frozenset()
    # For an Alpaca row: its instruction and input, which the last user message holds joined by a blank line.
    instruction: tuple[str, str] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    masked: dict[int, tuple[MaskedSpan, ...]] = field(default_factory=dict)  # by the index of the answer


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
class Segments:
    """Texts that are joined as they are, with no template, BOS or EOS. Each says whether it is a target."""

    segments: tuple[tuple[str, bool], ...]


@dataclass(frozen=True)
class Pretokenized:
    ids: list[int]
    loss_mask: list[bool]


@dataclass(frozen=True)
class Pair:
    """Two whole sequences that begin with the same prompt. The prompt's assistant turns are `unscored` in both."""

    chosen: Conversation | SourceTarget
    rejected: Conversation | SourceTarget


@dataclass(frozen=True)
class RecordGroup:
    """Several records from one row, such as the branches of a message tree. Each becomes an example of its own."""

    records: tuple["Record", ...]


@dataclass(frozen=True)
class Undesirable:
    """A row that is labelled bad. Its sequences go on the rejected side."""

    record: "Record"


Record = Conversation | SourceTarget | Document | Segments | Pretokenized | Pair | RecordGroup | Undesirable
