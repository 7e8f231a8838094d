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


def answer_score(model, row, side):
    """The summed log-prob of one side's answers after the prompt, and their number of tokens."""
    ids, labels = encode(row["prompt"] + row[side])
    labels[: len(encode(row["prompt"])[0])] = -100
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    return -F.cross_entropy(logits, labels[1:], reduction="none").double().sum(), int((labels != -100).sum())


def divergences(student, teacher, divergence="forward", temperature=1.0, top_k=None):
    """[tokens], from both models' logits [tokens, vocabulary]."""
    shared = min(student.shape[1], teacher.shape[1])
    q, p = ((logits[:, :shared].double() / temperature).softmax(-1) for logits in (student, teacher))
    if top_k and top_k < shared:
        order = p.argsort(-1, descending=True)
        q, p = (one.gather(1, order) for one in (q, p))
        q, p = (torch.cat([one[:, :top_k], one[:, top_k:].sum(-1, keepdim=True)], 1) for one in (q, p))

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    return {"forward": kl(p, q), "reverse": kl(q, p), "jsd": (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2}[divergence]


def target_logits(model, rows):
    """The logits [target tokens, vocabulary] of all rows, and those tokens."""
    logits, targets = [], []
    for ids, labels in (encode(row["messages"]) for row in rows):
        is_target = labels[1:] != -100
        logits.append(model(input_ids=ids[None], use_cache=False).logits[0, :-1][is_target])
        targets.append(labels[1:][is_target])
    return torch.cat(logits), torch.cat(targets)


def distill_loss(teacher, divergence="forward", temperature=1.0, sft_weight=0.0, top_k=None):
    """A `loss_of` for `train`."""

    def of_step(model, rows):
        student, targets = target_logits(model, rows)
        with torch.no_grad():
            taught, _ = target_logits(teacher.eval(), rows)
        mean = divergences(student, taught, divergence, temperature, top_k).mean()
        return temperature**2 * mean + sft_weight * F.cross_entropy(student, targets)

    return of_step


def dpo_loss(reference, loss="sigmoid", beta=0.1, label_smoothing=0, target_margin=0, dpo_weight=1, sft_weight=0):
    """A `loss_of` for `train`."""

    def of_pair(model, row):
        (w, w_count), (l, l_count) = (answer_score(model, row, side) for side in ("chosen", "rejected"))  # noqa: E741
        with torch.no_grad():
            w_ref, l_ref = (answer_score(reference, row, side)[0] for side in ("chosen", "rejected"))
        h, e = (w - w_ref) - (l - l_ref), label_smoothing
        value = {
            "sigmoid": -(1 - e) * torch.sigmoid(beta * h).log() - e * torch.sigmoid(-beta * h).log(),
            "hinge": (1 - beta * h).clamp(min=0),
            "ipo": ((w - w_ref) / w_count - (l - l_ref) / l_count - 1 / (2 * beta)) ** 2,
            "simpo": -torch.sigmoid(beta * (w / w_count - l / l_count) - target_margin).log(),
        }[loss]
        return value, w, w_count

    def of_step(model, rows):
        values, chosen, counts = zip(*(of_pair(model, row) for row in rows), strict=True)
        return dpo_weight * sum(values) / len(rows) - sft_weight * sum(chosen) / sum(counts)

    return of_step


def orpo_loss(beta=0.1):
    """A `loss_of` for `train`."""

    def odds(log_prob, count):
        probability = (log_prob / count).exp()
        return probability / (1 - probability)

    def of_step(model, rows):
        chosen, rejected = ([answer_score(model, row, side) for row in rows] for side in ("chosen", "rejected"))
        ratios = [odds(*good) / odds(*bad) for good, bad in zip(chosen, rejected, strict=True)]
        cross_entropy = -sum(log_prob for log_prob, _ in chosen) / sum(count for _, count in chosen)
        return cross_entropy - beta * sum(torch.sigmoid(ratio.log()).log() for ratio in ratios) / len(rows)

    return of_step


def log_ratio(model, reference, row, side="completion"):
    with torch.no_grad():
        of_reference, _ = answer_score(reference, row, side)
    return answer_score(model, row, side)[0] - of_reference


@torch.no_grad()
def kto_baseline(model, reference, rows):
    """Each row has another's answer under `partner`."""
    return max(sum(log_ratio(model, reference, row, "partner").item() for row in rows) / len(rows), 0)


def kto_loss(reference, loss="kto", beta=0.1, desirable_weight=1, undesirable_weight=1):
    """A `loss_of` for `train`."""

    def of_step(model, rows):
        z = kto_baseline(model, reference, rows) if loss == "kto" else 0
        total = 0
        for row in rows:
            h = log_ratio(model, reference, row)
            if row["label"]:
                total += desirable_weight * (1 - torch.sigmoid(beta * (h - z)))
            else:
                total += undesirable_weight * (1 - torch.sigmoid(beta * (z - h)))
        return total / len(rows)

    return of_step
