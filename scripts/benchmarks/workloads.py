"""The rows and settings of each benchmark."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

from benchmarks.hybrid import write_hybrid
from lit_llm.data.formats import choose_format
from lit_llm.data.reading import ReadingLog, open_source
from lit_llm.data.records import Conversation, Message, Pair, Record
from lit_llm.errors import UserError

# Lists of messages, under "prompt" and either "completion" or "chosen" and "rejected": both trainers read these.
Row = dict[str, list[Message]]

PREPARATION = "preparation"
MOST_ROWS = 5000  # of a large data set, the first are enough to choose from


@dataclass(frozen=True)
class Workload:
    title: str
    select: Callable[[list[Row]], list[Any]]
    pairs: bool = False
    lora: bool = True
    step_size: int = 16
    epochs: int = 1
    write_model: Callable[[str, Path], str] | None = None  # makes the workload's own model, with --model's tokenizer
    task: Literal["orpo", "kto", "distill"] | None = None  # by default DPO on pairs, and SFT on other rows


def characters(*parts: list[Message]) -> int:
    return sum(len(message["content"]) for part in parts for message in part)


def short_rows_behind_system_prompt(rows: list[Row]) -> list[Row]:
    system: Message = {"role": "system", "content": Path(__file__).with_name("system_prompt.txt").read_text().strip()}
    short = [row for row in rows if characters(*row.values()) < 400 and row["prompt"][0]["role"] == "user"]
    return [{**row, "prompt": [system, *row["prompt"]]} for row in short[:32]]


def pairs_under(rows: list[Row], most_characters: int) -> list[Row]:
    sides = ("chosen", "rejected")
    return [row for row in rows if all(characters(row["prompt"], row[side]) < most_characters for side in sides)]


def moderate_pairs(rows: list[Row]) -> list[Row]:
    return pairs_under(rows, 2600)[:16]


def short_pairs(rows: list[Row]) -> list[Row]:
    return pairs_under(rows, 1000)[:16]


def labelled_answers(rows: list[Row]) -> list[dict[str, Any]]:
    """One answer of each pair, so that no two rows have the same prompt."""
    sides = zip(short_pairs(rows), cycle(["chosen", "rejected"]))
    return [{"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} for row, side in sides]


def long_prompts_with_short_answers(rows: list[Row]) -> list[Row]:
    def cut(answer: list[Message]) -> list[Message]:
        return [{"role": "assistant", "content": answer[0]["content"][:200]}]

    rows = [{**row, "chosen": cut(row["chosen"]), "rejected": cut(row["rejected"])} for row in rows]
    rows = [row for row in rows if row["chosen"] != row["rejected"] and characters(row["prompt"]) < 2400]
    return sorted(rows, key=lambda row: -characters(row["prompt"]))[:16]


WORKLOADS = {
    "sft": Workload("all weights, the first rows, in steps of 16", lambda rows: rows[:32], lora=False),
    "sft-long": Workload("as sft, on enough rows to time a GPU", lambda rows: rows[:256], lora=False),
    "sft-system-prompt": Workload(
        "LoRA, rows under 400 characters behind one 280-word system prompt, in steps of 16",
        short_rows_behind_system_prompt,
    ),
    "sft-hybrid": Workload(
        "as sft-system-prompt, on a random hybrid of Qwen3.5's kind",
        short_rows_behind_system_prompt,
        write_model=write_hybrid,
    ),
    "dpo": Workload(
        "LoRA, pairs under 2,600 characters a side, in steps of 8", moderate_pairs, pairs=True, step_size=8
    ),
    "dpo-long-prompts": Workload(
        "LoRA, the longest prompts under 2,400 characters with answers cut to 200, in steps of 8",
        long_prompts_with_short_answers,
        pairs=True,
        step_size=8,
    ),
    "dpo-three-epochs": Workload(
        "LoRA, the pairs of dpo for three epochs", moderate_pairs, pairs=True, step_size=8, epochs=3
    ),
    "orpo": Workload(
        "LoRA, pairs under 1,000 characters a side, in steps of 8", short_pairs, pairs=True, step_size=8, task="orpo"
    ),
    "kto": Workload(
        "LoRA, a good or a bad answer from each pair of orpo, in steps of 8",
        labelled_answers,
        pairs=True,
        step_size=8,
        task="kto",
    ),
    "distill": Workload(
        "LoRA, forward KL from --teacher on the first rows, in steps of 8",
        lambda rows: rows[:16],
        step_size=8,
        task="distill",
    ),
    "distill-system-prompt": Workload(
        "as distill, on the first half of the rows of sft-system-prompt",
        lambda rows: short_rows_behind_system_prompt(rows)[:16],
        step_size=8,
        task="distill",
    ),
}


def read_rows(path: str, *, pairs: bool) -> list[Row]:
    """The source's rows that get the same loss mask from both trainers: plain chats, trained on the last answer."""
    fields = [row.fields for row in islice(open_source({"path": path})["train"].rows(ReadingLog()), MOST_ROWS)]
    format = choose_format(fields[:100], {"path": path}, pairs=pairs)
    if rows := [row for one in fields if (row := _as_row(format.parse(one)))]:
        return rows
    raise UserError(f"{path} has no plain chats, without tools or reasoning, to benchmark on")


def numbered(rows: list[Row], count: int) -> Iterator[Row]:
    """`count` rows that all differ, so that no cache of texts can help."""
    for number, row in enumerate(islice(cycle(rows), count)):
        *earlier, question = row["prompt"]
        yield {**row, "prompt": [*earlier, {**question, "content": f"{number}. {question['content']}"}]}


def write_rows(rows: Iterable[Row], folder: Path) -> str:
    folder.mkdir(exist_ok=True)
    with (path := folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def _as_row(record: Record) -> Row | None:
    if isinstance(record, Conversation) and _is_plain(record):
        return {"prompt": record.messages[:-1], "completion": record.messages[-1:]}
    if isinstance(record, Pair) and _is_plain(record.chosen) and _is_plain(record.rejected):
        (*prompt, chosen), (*other_prompt, rejected) = record.chosen.messages, record.rejected.messages
        if prompt == other_prompt and chosen != rejected:
            return {"prompt": prompt, "chosen": [chosen], "rejected": [rejected]}
    return None


def _is_plain(chat: Conversation) -> bool:
    ends_in_answer = [message["role"] for message in chat.messages[-2:]] == ["user", "assistant"]
    only_text = all(len(message) == 2 and message["content"].strip() for message in chat.messages)
    return ends_in_answer and only_text and not chat.tools
