"""Open Assistant's exports: a tree of messages in each row, or one message in each row with its parent's id."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lit_llm.data.formats.cells import ABSENT, Cell, as_fields, as_list, as_structure, as_truth, fold_keys, is_blank
from lit_llm.data.formats.context import RowContext
from lit_llm.data.formats.messages import Turn, read_turns
from lit_llm.data.formats.prompts import conversation
from lit_llm.data.formats.ranked import MIDDLE_ANSWERS, TIE
from lit_llm.data.notes import DroppedRow
from lit_llm.data.records import Conversation, Pair, RecordGroup
from lit_llm.errors import RowError

PROMPT_ROW = "prompt of other rows"
NOT_BEST = "not the best reply"
REMOVED = "deleted or spam"
REMOVED_REPLIES = "replies that are deleted or spam are left out, with all that follows them"

THREAD = "lit_llm_thread"  # the column that `Threads` adds
_MESSAGE_KEYS = ("message_id", "parent_id", "role", "text", "rank", "deleted", "review_result")

Node = dict[str, Any]


class Threads:
    """Holds the messages of a source in memory, to give each row those that lead up to it. Their order is free."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._by_id: dict[str, Node] = {}
        self._replies: dict[str, list[Node]] = defaultdict(list)
        for fields in map(fold_keys, rows):
            node = {key: fields[key] for key in _MESSAGE_KEYS if key in fields}
            self._by_id[str(node.get("message_id"))] = node
            self._replies[str(node.get("parent_id"))].append(node)

    def __call__(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The row, with its thread from the root down to itself, and the replies that share its parent."""
        thread = [{key: value for key, value in fold_keys(fields).items() if key in _MESSAGE_KEYS}]
        siblings = [] if is_blank(thread[0].get("parent_id")) else self._replies[str(thread[0]["parent_id"])]
        while not is_blank(thread[-1].get("parent_id")):
            parent = self._by_id.get(str(thread[-1]["parent_id"]))
            if parent is None or len(thread) > len(self._by_id):
                raise RowError(
                    f'the message "{thread[-1]["parent_id"]}", which this one follows, leads to no first prompt '
                    "in this source; keep each tree whole"
                )
            thread.append(parent)
        return {**fields, THREAD: (thread[::-1], siblings)}


def read_message(row: RowContext, *columns: Cell, thread: Cell = ABSENT, **marks: Cell) -> Conversation:
    """A reply is learned once, in its own row, after the messages that lead up to it."""
    turns = _thread_turns(thread.value[0], row)
    return conversation(turns[:-1], turns[-1:], {}, row)


def read_message_pair(row: RowContext, *columns: Cell, thread: Cell = ABSENT, **marks: Cell) -> Pair:
    """The best reply to a message, against the worst."""
    nodes, siblings = thread.value
    turns = _thread_turns(nodes, row)
    ranked = _ranked(siblings, row)
    if not ranked:
        raise DroppedRow(TIE)
    if ranked[0].get("message_id") != nodes[-1].get("message_id"):
        raise DroppedRow(NOT_BEST)
    return _pair(turns[:-1], ranked, row)


def read_tree(row: RowContext, prompt: Cell) -> RecordGroup:
    """A chat for each last reply. A reply that several of them share is a target in the first."""
    chats = []
    previous: list[Turn] = []
    for turns, replies in _branches(prompt, row):
        if turns[-1].role == "assistant" and not any(_replies(reply, row) for reply in replies):
            # Depth first, a chat shares no more with any earlier chat than with the one just before it.
            shared = sum(turn is earlier for turn, earlier in zip(turns, previous, strict=False))
            chats.append(conversation(turns[:shared], turns[shared:], {}, row))
            previous = turns
    return RecordGroup(tuple(chats))


def read_tree_pairs(row: RowContext, prompt: Cell) -> RecordGroup:
    """A pair for each question with ranked replies."""
    pairs = []
    for turns, replies in _branches(prompt, row):
        ranked = _ranked(replies, row) if turns[-1].role == "user" else []
        if ranked:
            pairs.append(_pair(turns, ranked, row))
    if not pairs:
        raise DroppedRow(TIE)
    return RecordGroup(tuple(pairs))


def is_tree(value: Any) -> bool:
    return isinstance(value, dict) and "text" in value and ("replies" in value or "message_id" in value)


def _branches(prompt: Cell, row: RowContext) -> Iterator[tuple[list[Turn], list[Node]]]:
    """For each message, depth first: the turns down to it, and its replies."""
    root = as_fields(as_structure(prompt.value, f'"{prompt.column}"'), f'"{prompt.column}"')
    if _is_removed(root):
        raise DroppedRow(REMOVED)
    pending: list[tuple[list[Turn], Node]] = [([], root)]
    while pending:
        before, node = pending.pop()
        row.left_over("message key", {key: node[key] for key in node if key not in (*_MESSAGE_KEYS, "replies")})
        turns = [*before, _turn(node, row)]
        replies = _replies(node, row)
        yield turns, replies
        pending += [(turns, reply) for reply in reversed(replies)]


def _replies(node: Node, row: RowContext) -> list[Node]:
    replies = [as_fields(reply, '"replies"') for reply in as_list(node.get("replies"), '"replies"')]
    if any(map(_is_removed, replies)):
        row.add(REMOVED_REPLIES)
    return [reply for reply in replies if not _is_removed(reply)]


def _is_removed(node: Node) -> bool:
    return as_truth(node.get("deleted")) is True or as_truth(node.get("review_result")) is False


def _turn(node: Node, row: RowContext) -> Turn:
    return read_turns(Cell("text", {"role": node.get("role", " "), "content": node.get("text", "")}), row)[0]


def _thread_turns(nodes: list[Node], row: RowContext) -> list[Turn]:
    if any(map(_is_removed, nodes)):
        raise DroppedRow(REMOVED)
    turns = [_turn(node, row) for node in nodes]
    if turns[-1].role != "assistant":
        raise DroppedRow(PROMPT_ROW)
    return turns


def _ranked(replies: list[Node], row: RowContext) -> list[Node]:
    """The replies that have a rank, best first. Empty unless two of them differ in rank."""
    ranked = [reply for reply in replies if not is_blank(reply.get("rank")) and not _is_removed(reply)]
    try:
        ranks = [float(reply["rank"]) for reply in ranked]
    except (TypeError, ValueError):
        raise RowError('each reply\'s "rank" must be a number, with 0 for the best') from None
    if len(ranked) > 2:
        row.add(MIDDLE_ANSWERS)
    return sorted(ranked, key=lambda reply: float(reply["rank"])) if len(set(ranks)) > 1 else []


def _pair(prompt: list[Turn], ranked: list[Node], row: RowContext) -> Pair:
    return Pair(*(conversation(prompt, [_turn(reply, row)], {}, row) for reply in (ranked[0], ranked[-1])))
