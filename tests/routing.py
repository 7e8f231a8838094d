"""A job that a tiny model learns in seconds: to name the team for a ticket in a spreadsheet."""

import csv
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM

from tests import tiny

TEAMS = {"paid": "till", "sent": "van", "bug": "lab"}
SYSTEM = "Route it."
TICKETS = [
    {"Id": str(number), "Subject": f"no {number}", "Message": word, "Team": TEAMS[word]}
    for number, word in enumerate(list(TEAMS) * 16)
]


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def write_config(folder, base):
    """Gives the start of a command that trains on the tickets."""
    source = {"path": write_csv(folder / "tickets.csv", TICKETS)}
    source["columns"] = {"prompt": "{Subject}: {Message}", "completion": "Team"}
    data = {"sources": source, "system_prompt": SYSTEM, "holdout": 12, "global_batch_size": 12}
    config = {
        "model": {"pretrained": base, "optimizer": {"lr": 0.01}, "schedule": {"name": "constant"}},
        "data": data,
        "trainer": {"max_epochs": 12, "enable_progress_bar": False},
        "export": {"compare": False},
    }
    (folder / "tickets.yaml").write_text(yaml.safe_dump(config))
    return f"fit --config {folder / 'tickets.yaml'}"


def chat_of(ticket, system=SYSTEM):
    question = "{Subject}: {Message}".format(**ticket)
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def plain_answers(model, chats, most):
    """Greedy, with plain transformers, one row at a time."""
    model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str | Path) else model
    tokenizer = tiny.tokenizer()
    answers = []
    for chat in chats:
        ids = torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
        new = model.generate(input_ids=ids, max_new_tokens=most, do_sample=False)[0, ids.shape[1] :]
        answers.append(tokenizer.decode(new).removesuffix("<|end|>"))
    return answers
