"""Feature rows in sequences, from the files to the answers of an export."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lit_llm import DPOModule, FeedbackData, KTOModule, LoRA, PreferenceData, Rotation, SFTData, SFTModule, UserError
from lit_llm.data.partners import partners
from tests import plain, tiny, video
from tests.ranks import on_ranks
from tests.running import SGD, assert_same_folders, command, fit, rarely
from tests.strategies.runs import alone, line, overlay

IN_ORDER = {"features": "clips.pth", "global_batch_size": 3, "shuffle": False}


@pytest.fixture
def clips():
    return video.write_files()


def log_prob(model, projector, frames, messages, after=0):
    """Of the answers from the message numbered `after` on, through `inputs_embeds`."""
    ids, labels = plain.encode(messages)
    labels[: len(plain.encode(messages[:after])[0]) if after else 0] = -100
    start = len(plain.TOKENIZER.encode("<|user|>" + messages[0]["content"].partition("<video>")[0]))
    end = start + len("<video>")
    embed = model.get_input_embeddings()
    embeddings = torch.cat([embed(ids[:start]), projector(frames), embed(ids[end:])])
    labels = torch.cat([labels[:start], torch.full([len(frames)], -100), labels[end:]])
    logits = model(inputs_embeds=embeddings[None], use_cache=False).logits[0, :-1]
    return -F.cross_entropy(logits, labels[1:], reduction="none").double().sum(), int((labels != -100).sum())


def with_projector(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    projector = torch.nn.Linear(video.WIDTH, 32)
    projector.load_state_dict({name.rpartition(".")[2]: one for name, one in torch.load("projector.bin").items()})
    model.mm_projector = projector
    return model


def assert_equal_runs(curves, module, expected, steps):
    assert curves["train/loss"] == pytest.approx(steps[0], abs=2e-5)
    assert curves["train/grad_norm"] == pytest.approx(steps[1], rel=1e-4)
    torch.testing.assert_close(module.model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("family", "tokens"), [("llama", 1), ("llama", 1000), ("gemma2", 1000), ("bloom", 1000)])
def test_sft_equals_a_plain_loop_over_inputs_embeds(family, tokens, clips):
    def loss_of(model, rows):
        scores = [log_prob(model, model.mm_projector, clips[row["video"]], row["messages"]) for row in rows]
        return -sum(one for one, _ in scores) / sum(count for _, count in scores)

    folder = tiny.saved("model", family)
    module = SFTModule(folder, projector={"path": "projector.bin", "trainable": True}, **SGD)
    expected = with_projector(folder)

    curves = fit(module, SFTData("chats.jsonl", micro_batch_tokens=tokens, **IN_ORDER))

    assert_equal_runs(curves, module, expected, plain.train(expected, video.CHATS, 3, loss_of=loss_of))


@pytest.mark.slow
def test_kto_s_baseline_puts_the_partner_s_answer_after_the_row_s_own_features(llama, clips):
    rows = [row | {"label": True} for row in video.CHATS]
    module = KTOModule(llama, projector={"path": "projector.bin"}, **SGD)
    path = tiny.write("labelled.jsonl", rows)

    curves = fit(module, FeedbackData(path, val_sources=path, **IN_ORDER))

    reference = with_projector(llama)
    ratios = []
    for row, other in zip(rows, partners(len(rows), seed=42), strict=True):
        mismatched = clips[row["video"]], [row["messages"][0], rows[other]["messages"][1]]
        trained, before = (
            log_prob(model, reference.mm_projector, *mismatched)[0] for model in (module.model, reference)
        )
        ratios.append((trained - before).item())
    assert curves["val/kl"] == pytest.approx([np.mean(ratios)], abs=1e-4)


def test_dpo_scores_every_turn_of_a_chain_and_its_reference_sees_the_features(llama, clips):
    def sides(model, row):
        return [
            log_prob(model, model.mm_projector, clips[row["vid"]], [row["prompt"], *row[side]], 1)[0]
            for side in ("chosen", "rejected")
        ]

    def loss_of(model, rows):
        both = [(sides(model, row), [one.detach() for one in sides(reference, row)]) for row in rows]
        return sum(-F.logsigmoid(0.1 * (own[0] - ref[0] - own[1] + ref[1])) for own, ref in both) / len(rows)

    module = DPOModule(llama, projector={"path": "projector.bin", "trainable": True}, **SGD)
    expected = with_projector(llama)
    reference = with_projector(llama)

    curves = fit(module, PreferenceData("chains.json", **IN_ORDER))

    assert_equal_runs(curves, module, expected, plain.train(expected, video.PAIRS, 3, loss_of=loss_of))


@pytest.mark.slow
def test_other_features_or_another_projector_give_another_loss_and_a_new_reference(llama, clips, capsys):
    def run():
        module = DPOModule(llama, projector={"path": "projector.bin"}, tuning=LoRA(), optimizer={"lr": 0.01})
        losses = fit(module, PreferenceData("chains.json", **IN_ORDER))["train/loss"]
        assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
        return round(losses[1], 5), "Computing the reference" in capsys.readouterr().err

    first = run()
    again = run()
    torch.save({name: -frames for name, frames in clips.items()}, "clips.pth")
    other_features = run()
    torch.save({name: 2 * one for name, one in torch.load("projector.bin").items()}, "projector.bin")

    losses, computed = zip(first, again, other_features, run(), strict=True)
    assert computed == (True, False, True, True)
    assert len(set(losses)) == 3


def test_a_video_is_computed_once_and_another_one_shares_nothing(llama, clips):
    def computed(*rows):
        data = SFTData(tiny.write("some.jsonl", rows), **IN_ORDER)
        fit(SFTModule(llama), data)
        (batch,) = data.splitter().step([data.prepared.splits["train"][i] for i in range(len(rows))]).micro_batches
        return len(batch.input_ids), len(batch.frames)

    row = {"video": "a", "prompt": "look at this <video> what?", "completion": "yes"}
    tokens, frames = computed(row)
    clips["c"][0] = clips["a"][0]
    torch.save(clips, "clips.pth")

    assert computed(row, row | {"completion": "no!"}) == (tokens + 3, frames)
    assert computed(row, row | {"video": "c"}) == (2 * tokens - len("_look at this "), 2 * frames)


def preview(llama, capsys, arguments):
    assert command(f"preview --model.pretrained {llama} {arguments} --json") == 0
    return [json.loads(one) for one in capsys.readouterr().out.splitlines()]


def test_a_file_of_either_kind_and_a_folder_give_one_run(llama, clips):
    save_file(clips, "clips.safetensors")
    Path("clips").mkdir()
    for name, frames in clips.items():
        np.save(f"clips/{name}.npy", frames.numpy())

    runs = [
        fit(SFTModule(llama), SFTData("chats.jsonl", features=one, loader={"workers": 1}))["train/loss"]
        for one in ("clips.pth", "clips.safetensors", "clips")
    ]

    assert runs[0] == runs[1] == runs[2]


def test_time_tokens_become_two_digits_and_frames_are_never_targets_or_cut(llama, clips, capsys):
    turns = [{"from": "human", "value": "when?"}, {"from": "gpt", "value": "<s0> to <e0>"}]
    turns += [{"from": "human", "value": "<video>"}, {"from": "gpt", "value": "<s1>"}]
    meta = {"duration": 200.0, "token": {"<s0>": 13.2, "<e0>": 200.0, "<s1>": 0}}
    Path("times.json").write_text(json.dumps([{"id": "a", "conversations": turns, "meta": meta}]))
    arguments = "--data.sources times.json --data.features clips.pth"

    (row,) = preview(llama, capsys, arguments)
    ids, scored = (np.array(row["sequences"][0][key]) for key in ("input_ids", "scored"))
    (cut,) = preview(llama, capsys, f"{arguments} --data.max_length {np.argmax(ids < 0) + 3}")

    assert plain.TOKENIZER.decode(ids[scored == 1]) == "07 to 99<|end|>00<|end|>"
    assert (row["features"], int((ids < 0).sum())) == ("a", len(clips["a"]))
    assert cut["sequences"][0]["input_ids"] == ids[: np.argmax(ids < 0)].tolist()
    assert command(f"preview --model.pretrained {llama} {arguments}") == 0
    assert "<|user|>⟨10 frames⟩<|end|>" in capsys.readouterr().out


def test_close_pairs_can_be_left_out(llama, clips, capsys):
    arguments = "--model DPOModule --data PreferenceData --data.features clips.pth"

    kept = preview(llama, capsys, arguments + " --data.sources '{path: chains.json, min_score_gap: 10}'")

    assert [row["row"] for row in kept] == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("frames", "prompt", "message"),
    [
        (torch.zeros(4, 7), "<video>", 'line 2: the features of "b" have the width 7, and the others 6'),
        (torch.full((4, 6), torch.nan), "<video>", 'line 2: the features of "b" are not finite'),
        (torch.zeros(4, 6), "what?", 'line 2: the row has the features "b", but no <video>'),
        (torch.zeros(6), "<video>", r'line 2: the features of "b" have the shape \[6\]'),
    ],
)
def test_bad_features_are_told_with_row_and_id(frames, prompt, message, llama, clips):
    torch.save(clips | {"b": frames}, "clips.pth")
    rows = [{"id": "a", "prompt": "<video>", "completion": "yes"}, {"id": "b", "prompt": prompt, "completion": "no"}]

    with pytest.raises(UserError, match=message):
        fit(SFTModule(llama), SFTData(tiny.write("two.jsonl", rows), features="clips.pth"))


def test_check_lists_every_id_without_features_and_a_projector_of_another_width(llama, clips, capsys):
    check = f"check --model.pretrained {llama} --data.sources chats.jsonl --data.features clips.pth"
    check += " --model.projector.path projector.bin"
    torch.save({"b": clips["b"]}, "clips.pth")
    assert command(check) == 1
    assert "\n  a (chats.jsonl, line 1)\n  c (chats.jsonl, line 3)" in capsys.readouterr().err

    torch.save({name: frames[:, :5] for name, frames in clips.items()}, "clips.pth")
    assert command(check) == 1
    assert (
        'line 1: the features of "a" have the width 5, and the projector in projector.bin takes 6'
        in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("settings", "moving"),
    [
        ({"projector": {"alone": True}}, lambda name: "mm_projector" in name),
        ({"projector": {"path": "projector.bin"}}, lambda name: "mm_projector" not in name),
        ({"tuning": Rotation(9000, 1)}, lambda name: True),
    ],
    ids=["alone", "frozen", "rotating"],
)
def test_the_projector_trains_alone_with_the_rest_or_not_at_all(settings, moving, llama, clips):
    before, after = (SFTModule(llama, optimizer={"lr": lr}, **settings) for lr in (0, 0.01))
    for module in (before, after):
        fit(module, SFTData("chats.jsonl", **IN_ORDER), max_epochs=3)

    assert all(one.equal(before.state_dict()[name]) != moving(name) for name, one in after.state_dict().items())


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.slow
def test_a_run_resumes_and_its_export_answers_about_the_features(tuning, llama, clips, capsys):
    arguments = f"{line(llama, tuning=tuning)} --data.features clips.pth"
    alone(f"{arguments} --trainer.max_steps 1", "run")
    alone(f"{arguments} --ckpt_path last", "run")
    assert command("export run again") == 0
    projector = load_file("again/projector.safetensors")
    torch.testing.assert_close(projector, load_file(f"{alone(arguments)}/model/projector.safetensors"), rtol=0, atol=0)
    capsys.readouterr()

    assert command("generate again what? --features clips.pth --feature_id b --max_new_tokens 5") == 0

    model, found = AutoModelForCausalLM.from_pretrained("again", output_loading_info=True)
    before, after = (
        model.get_input_embeddings()(torch.tensor(plain.TOKENIZER.encode(text)))
        for text in ("<|user|>", "\nwhat?<|end|>\n<|assistant|>")
    )
    frames = F.linear(clips["b"], projector["mm_projector.weight"], projector["mm_projector.bias"])
    expected = model.generate(inputs_embeds=torch.cat([before, frames, after])[None], max_new_tokens=5)[0]
    assert capsys.readouterr().out == plain.TOKENIZER.decode(expected, skip_special_tokens=True) + "\n"
    assert not found["unexpected_keys"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3", rarely("context"), rarely("pipeline")])
def test_two_ranks_give_one_process_s_run(strategy, llama, clips):
    tiny.write("chats.jsonl", [*video.CHATS, *tiny.chats(4)])
    arguments = f"{line(llama)} --data.features clips.pth"

    on_ranks(2, f"{arguments} {overlay(strategy)} --trainer.default_root_dir run")

    assert_same_folders("run", alone(arguments))
    found, expected = (load_file(f"{folder}/model/projector.safetensors") for folder in ("run", "alone"))
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


def events(count, draw):
    """Each video has 8 frames, of which a run is marked. The answer, its first and last frame, is nowhere else."""
    for _ in range(count):
        start, end = sorted(draw.sample(range(8), 2))
        frames = torch.cat([torch.eye(8), torch.randn(8, 4) / 10], dim=1)
        frames[start : end + 1, :8] *= -1
        yield frames, f"{start}{end}"


def accuracy(folder, videos, answers):
    model = AutoModelForCausalLM.from_pretrained(folder)
    projector = load_file(f"{folder}/projector.safetensors")
    frames = F.linear(torch.stack(videos), projector["mm_projector.weight"], projector["mm_projector.bias"])
    texts = ("<|user|>", "<|end|>\n<|assistant|>")
    before, after = (
        model.get_input_embeddings()(torch.tensor([plain.TOKENIZER.encode(text)] * len(videos))) for text in texts
    )
    said = model.generate(inputs_embeds=torch.cat([before, frames, after], dim=1), max_new_tokens=2)
    return np.mean(np.array(plain.TOKENIZER.batch_decode(said)) == np.array(answers))


@pytest.mark.slow
def test_sft_and_then_dpo_learn_what_only_the_features_tell(llama):
    draw = random.Random(0)
    torch.manual_seed(0)
    videos, answers = map(list, zip(*events(1000, draw), strict=True))
    torch.save(dict(enumerate(videos)), "clips.pth")
    rows = [
        {"id": n, "prompt": "<video>", "chosen": answer, "rejected": draw.choice(answers)}
        for n, answer in enumerate(answers[:800])
    ]
    data = {"features": "clips.pth", "global_batch_size": 16}
    first = SFTModule(llama, optimizer={"lr": 0.01})
    fit(first, SFTData({"path": tiny.write("rows.jsonl", rows), "format": "chosen"}, **data), max_epochs=2)
    first.export("sft")
    second = DPOModule("sft", optimizer={"lr": 0.002}, beta=0.5, sft_weight=1)
    fit(second, PreferenceData("rows.jsonl", **data))
    second.export("dpo")

    after_sft, after_dpo = (accuracy(folder, videos[800:], answers[800:]) for folder in ("sft", "dpo"))
    shuffled = accuracy("dpo", draw.sample(videos[800:], 200), answers[800:])

    print(f"held-out accuracy: {after_sft} after SFT, {after_dpo} after DPO, {shuffled} shuffled; chance is 1/28")
    assert 0.3 < after_sft <= after_dpo and after_dpo > 0.7
    assert shuffled < 0.1
