"""Small files of features, and of rows about them."""

import json
from pathlib import Path

import torch

from tests import tiny

WIDTH = 6


def said(role, text):
    return {"role": role, "content": text}


QUESTIONS = [("abc"[number % 3], said("user", f"look at this <video>\nwhat, {number}?")) for number in range(6)]
CHATS = [{"video": id_, "messages": [asked, said("assistant", f"a {id_} " * 2)]} for id_, asked in QUESTIONS]
PAIRS = [
    {
        "vid": id_,
        "prompt": asked,
        "chosen": [said("assistant", f"a {id_}"), said("user", "when?"), said("assistant", "early")],
        "rejected": [said("assistant", "nothing"), said("user", "when?"), said("assistant", "late")],
    }
    for id_, asked in QUESTIONS
]


def as_sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


def projector_weights(prefix="model."):
    return {
        f"{prefix}mm_projector.weight": torch.randn(32, WIDTH) / 10,
        f"{prefix}mm_projector.bias": torch.randn(32) / 10,
    }


def write_files():
    """clips.pth, projector.bin, chats.jsonl, and chains.json with parallel lists. Gives the features."""
    torch.manual_seed(0)
    clips = {name: torch.randn(frames, WIDTH) for name, frames in (("a", 10), ("b", 13), ("c", 10))}
    torch.save(clips, "clips.pth")
    torch.save(projector_weights(), "projector.bin")
    tiny.write("chats.jsonl", CHATS)
    lists = {side: [list(map(as_sharegpt, row[side])) for row in PAIRS] for side in ("chosen", "rejected")}
    lists |= {"vid": [row["vid"] for row in PAIRS], "prompt": [as_sharegpt(row["prompt"]) for row in PAIRS]}
    scores = {"preference": [0] * 6, "preference_accept": [20, 25, 30, 35, 40, 45], "preference_reject": [20] * 6}
    Path("chains.json").write_text(json.dumps(lists | scores))
    return clips
