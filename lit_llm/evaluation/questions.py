"""An example as a question: the tokens before its last answer, and the text of that answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lit_llm import terminal
from lit_llm.batch import CHOSEN, Example
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.chat.probes import ANSWER, FOLLOW_UP, QUESTION
from lit_llm.model.config import listed_ids


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    reference: str
    reference_tokens: int  # with its stop token


def stop_token_ids(template: ChatTemplate) -> list[int]:
    return [*template.stop_token_ids, *listed_ids(template.tokenizer.eos_token_id)]


def question_in(example: Example, is_truncated: bool, template: ChatTemplate) -> Question | None:
    """Of a pair, its chosen side. A document has no prompt, and an answer that is bad or was cut is no reference."""
    if example.side != CHOSEN:
        return None
    sequence = [one for one in example.sequences if one.side == CHOSEN][-1]
    end = np.flatnonzero(sequence.loss_mask)[-1] + 1
    start = np.flatnonzero(~sequence.loss_mask[:end])[-1] + 1
    answer = sequence.ids[start:end].tolist()
    stops = stop_token_ids(template)
    stop = next((place for place, token in enumerate(answer) if token in stops), None)
    if start < 2 or (is_truncated and stop is None):
        return None
    return Question(sequence.ids[:start].tolist(), template.tokenizer.decode(answer[:stop]).strip(), len(answer))


def warn_of_long_references(questions: Sequence[Question], max_new_tokens: int, setting: str) -> None:
    lengths = [one.reference_tokens for one in questions if one.reference_tokens > max_new_tokens]
    if lengths:
        problem = f"{len(lengths):,} of {terminal.counted(len(questions), 'right answer')} exceed {setting}"
        terminal.warn(
            f"{problem} ({max_new_tokens}), so no model can give them whole; the longest has {max(lengths):,}"
        )


class PromptText:
    """Gives a prompt's last user message, without the template's markup and the system prompt, for people to read."""

    def __init__(self, template: ChatTemplate) -> None:
        self.tokenizer = template.tokenizer
        chat = template.render.probe([QUESTION, ANSWER, FOLLOW_UP], prompt=True)
        self._opening = chat.partition(QUESTION["content"])[0]
        before, _, self._closing = chat.rpartition(FOLLOW_UP["content"])
        self._header = before.rpartition(ANSWER["content"])[2]

    def __call__(self, ids: list[int]) -> str:
        text = self.tokenizer.decode(ids).removeprefix(self._opening).removesuffix(self._closing)
        text = text.rpartition(self._header)[2] if self._header.strip() else text
        return text.removeprefix(self.tokenizer.bos_token or "")
