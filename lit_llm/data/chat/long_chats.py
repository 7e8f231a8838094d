"""Finds the answers of a long chat without rendering all of its history for each.

The answers are taken in blocks. Within a block, the chat is rendered without its middle: the exchanges between the
first one and the block. The text of that middle is then put back in. Whole renders of the block's first and last
answers say what that text is and where it goes. If the two disagree, each answer of the block is rendered whole.
"""

from contextlib import suppress
from functools import cached_property

from lit_llm.data.chat.answers import Answer, AnswerFinder
from lit_llm.data.chat.rendering import Messages, Tools
from lit_llm.data.token_ids import shared_length
from lit_llm.errors import RowError

_BLOCK = 20  # exchanges


class ChatAnswers:
    """The answers of one chat. `wanted` are the indices of those that will be asked for, in order."""

    def __init__(self, finder: AnswerFinder, messages: Messages, tools: Tools, wanted: list[int]) -> None:
        self._finder = finder
        self._messages = messages
        self._tools = tools
        self._wanted = wanted
        self._block: dict[int, Answer | None] = {}

    def at(self, index: int) -> Answer | None:
        """The turn of message `index`, or None if the template cannot prompt for it."""
        if len(self._wanted) > _BLOCK and index not in self._block and index in self._wanted[_BLOCK // 2 :]:
            block = self._wanted[self._wanted.index(index) :][:_BLOCK]
            self._block = dict.fromkeys(block)
            with suppress(RowError):  # which rendering whole raises again, at the answer that causes it
                self._block |= self._answers_of(block)
        return self._block.get(index) or self._whole(index)

    def _whole(self, index: int) -> Answer | None:
        messages = self._messages[: index + 1]
        if any(message["role"] == "user" for message in messages):
            return self._finder.last(messages, self._tools)
        # A greeting. Many templates take one as history, yet cannot prompt for it.
        if len(messages) > 1:
            with suppress(RowError):
                return self._finder.last(messages, self._tools)
        return None

    @cached_property
    def _questions(self) -> list[int]:
        return [index for index, message in enumerate(self._messages) if message["role"] == "user"]

    def _answers_of(self, block: list[int]) -> dict[int, Answer]:
        asked = [index for index in self._questions if index < block[0]]
        if len(asked) < 4:
            return {}
        # Templates treat the first exchange and the last ones in ways of their own, so those stay.
        head = self._messages[: asked[1]]
        short = {index: self._last([*head, *self._messages[asked[-2] : index + 1]]) for index in block}
        first, last = (self._last(self._messages[: index + 1]) for index in (block[0], block[-1]))
        place = shared_length(first.text, short[block[0]].text)
        middle = first.text[place : place + len(first.text) - len(short[block[0]].text)]
        opening = first.text[:place]
        if not all(answer.text.startswith(opening) and answer.start >= place for answer in short.values()):
            return {}
        answers = {index: _with_inserted(answer, place, middle) for index, answer in short.items()}
        return answers if (answers[block[0]], answers[block[-1]]) == (first, last) else {}

    def _last(self, messages: Messages) -> Answer:
        return self._finder.last(messages, self._tools)


def _with_inserted(answer: Answer, place: int, text: str) -> Answer:
    return answer._replace(
        text=answer.text[:place] + text + answer.text[place:],
        start=answer.start + len(text),
        end=answer.end + len(text),
    )
