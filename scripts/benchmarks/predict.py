"""`lit-llm predict` against a loop of plain transformers."""

import json
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.commands import Bench
from benchmarks.tables import section
from benchmarks.workloads import characters
from lit_llm.cli.main import main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 200
NEW_TOKENS = 32


def against_a_loop(bench: Bench) -> str:
    """Greedy answers in fp32 to 200 short rows behind a system prompt, with loading and without imports."""
    system = Path(__file__).with_name("system_prompt.txt").read_text(encoding="utf-8").strip()
    chats = [[{"role": "system", "content": system}, row["prompt"][-1]] for row in bench.rows]
    chats = [chat for chat in chats if characters(chat[1:]) < 150][:ROWS]
    _plain_loop(chats[:1])  # which imports what transformers puts off, and reads the weights from the disk
    answers = {}
    seconds = {}
    contestants = {"transformers, one row at a time": _plain_loop, "`lit-llm predict`": partial(_predict, bench)}
    for name, answer in contestants.items():
        start = time.perf_counter()
        answers[name] = answer(chats)
        seconds[name] = time.perf_counter() - start
    plain = next(iter(seconds.values()))
    rows = [[name, f"{took:.1f}", f"{len(chats) / took:.2f}", f"{plain / took:.1f}x"] for name, took in seconds.items()]
    same = sum(one == other for one, other in zip(*answers.values(), strict=True))
    title = f"predict: {len(chats)} rows, answers of up to {NEW_TOKENS} tokens"
    return section(title, ["contestant", "seconds", "rows/s", "speed"], rows, [f"{same} of the answers are the same."])


def _plain_loop(chats: list) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    answers = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0, inputs["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(ids).removesuffix(tokenizer.eos_token).removeprefix(" "))
    return answers


def _predict(bench: Bench, chats: list) -> list[str]:
    rows = bench.file("prompts", [{"messages": chat} for chat in chats])
    output = bench.folder / "answers.jsonl"
    with redirect_stdout(sys.stderr):
        if main(["predict", MODEL, rows, str(output), "--max_new_tokens", str(NEW_TOKENS), "--device", "cpu"]):
            sys.exit("lit-llm predict failed")
    with output.open(encoding="utf-8") as lines:
        return [json.loads(line)["prediction"] for line in lines]
