"""Answers each row of a file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import xxhash

from lit_llm import terminal
from lit_llm.data.reading import Row
from lit_llm.errors import RowError, require
from lit_llm.inference.batching import BatchGenerator, Completion
from lit_llm.inference.predictions import COLUMN, PredictionFile
from lit_llm.inference.prompt_rows import PromptReader, where
from lit_llm.inference.sampling import Decoding
from lit_llm.inference.trained_model import Placement, TrainedModel
from lit_llm.terminal import counted


def predict_rows(
    trained: TrainedModel,
    rows: Sequence[Row],
    reader: PromptReader,
    output: Path,
    placement: Placement,
    decoding: Decoding,
) -> None:
    """Write `rows` to `output`, each with its answer. Rows that an interrupted call has answered are not repeated."""
    prompts = _prompts(rows, reader)
    if any(COLUMN in row.fields for row in rows):
        terminal.note(f'The input has a column "{COLUMN}", which the new answers replace in the output')
    file = PredictionFile(output, rows, _key(trained, prompts, placement, decoding))
    waiting = [number for number in prompts if number not in file.answers]
    if file.answers:
        terminal.note(f"Going on after the {counted(len(file.answers), 'row')} answered before")
    prompter = reader.prompter
    model = trained.load(placement)
    decoding.seed_sampling()
    ids = [prompts[number] for number in waiting]
    generator = BatchGenerator(model, prompter.tokenizer, ids, prompter.stop_token_ids, decoding)
    try:
        with file:
            for number in range(len(rows)):
                if number not in prompts:
                    file.add(number, None)
            for place, (text, stopped) in with_progress(generator, "Answering"):
                # A template whose prompt ends in a word writes the space before the answer itself.
                file.add(waiting[place], Completion(text.removeprefix(" ") if prompter.template else text, stopped))
    except KeyboardInterrupt:
        terminal.warn(f"stopped with {counted(file.written, 'row')} in {output}; repeat the command to go on")
        raise
    cut = sum(not answer.stopped for answer in file.answers.values() if answer)
    if cut:
        limit = f"--max_new_tokens {decoding.max_new_tokens} or the end of the model's context"
        terminal.warn(f"{cut:,} of {counted(len(prompts), 'answer')} did not stop before {limit}")
    terminal.out.print(terminal.visible(f"Wrote {counted(len(rows), 'row')} to {output}"))


def with_progress(generator: BatchGenerator, title: str) -> Iterator[tuple[int, Completion]]:
    """The generator's answers, with a bar at a terminal, and elsewhere a line for each tenth of a long file."""
    total = len(generator.prompts)
    every = max(total // 10, generator.decoding.batch_size)
    with terminal.progress() as bar:
        task = bar.add_task(terminal.visible(title), total=total)
        for done, answer in enumerate(generator, start=1):
            yield answer
            bar.update(task, completed=done, refresh=True)
            if bar.disable and done % every == 0:
                terminal.note(f"{title}: {done:,} of {total:,}")


def _prompts(rows: Sequence[Row], reader: PromptReader) -> dict[int, list[int]]:
    """By the row's number, of the rows that can be answered."""
    prompts = {}
    problems = []
    for number, row in enumerate(rows):
        try:
            prompts[number] = reader.ids(row.fields)
        except RowError as error:
            problems.append(f"{where(row)}: {error}")
    if problems:
        require(prompts, f"no row can be answered; {problems[0]}")
        listed = "".join(f"\n  {problem}" for problem in problems[:5])
        terminal.warn(f"the {COLUMN} stays empty in {counted(len(problems), 'row')}, such as:{listed}")
    return prompts


def _key(trained: TrainedModel, prompts: dict[int, list[int]], placement: Placement, decoding: Decoding) -> str:
    """The batch size is no part of it, so that a smaller one can go on after memory ran out."""
    folder = Path(trained.location)
    files = sorted((file.name, file.stat().st_mtime_ns) for file in folder.glob("*.safetensors"))
    settings = [folder.resolve() if files else folder, files, placement.dtype, replace(decoding, batch_size=1)]
    digest = xxhash.xxh3_128(repr(settings).encode())
    for entry in prompts.items():
        digest.update(json.dumps(entry).encode())
    return digest.hexdigest()
