"""The oracle: plain transformers, one unpadded sequence at a time. Nothing here comes from lit_llm."""

import torch
import torch.nn.functional as F

from tests import tiny

TOKENIZER = tiny.tokenizer()


def encode(messages):
    """The ids under `tiny.TEMPLATE`, and the labels: each answer with its end token."""
    ids, labels = [], []
    for message in messages:
        head, body, tail = map(TOKENIZER.encode, (f"<|{message['role']}|>", message["content"] + "<|end|>", "\n"))
        ids += head + body + tail
        labels += [-100] + (body if message["role"] == "assistant" else [-100] * len(body)) + [-100]
    assert ids == TOKENIZER.apply_chat_template(messages)["input_ids"]
    return torch.tensor(ids), torch.tensor(labels)


def score(model, messages):
    """The summed log-prob of the answers, their number of tokens, and how many of those the model gets right."""
    ids, labels = (part.to(model.device) for part in encode(messages))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    log_prob = -F.cross_entropy(logits, labels[1:], reduction="sum")
    return log_prob, int((labels != -100).sum()), int((logits.argmax(-1) == labels[1:]).sum())


def sft_loss(model, rows):
    log_probs, counts, _ = zip(*(score(model, row["messages"]) for row in rows), strict=True)
    return -sum(log_probs) / sum(counts)


def train(model, rows, size, optimizer=None, loss_of=sft_loss, clip=1.0):
    """One epoch in file order, by default with SGD and momentum. Gives each step's loss and gradient norm."""
    model.train()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses, norms = [], []
    for start in range(0, len(rows), size):
        loss = loss_of(model, rows[start : start + size])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def logits(model):
    ids, _ = encode(tiny.chats(2)[1]["messages"])
    with torch.no_grad():
        return model.eval()(input_ids=ids[None]).logits
