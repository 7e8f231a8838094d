"""The oracles are torchmetrics, and values worked out on paper."""

import random

import numpy as np
import pytest
import torch
from torchmetrics.functional import classification, text

from lit_llm.errors import UserError
from lit_llm.evaluation.answer_text import calls_in
from lit_llm.evaluation.comparison import Evaluation, ModelResult
from lit_llm.evaluation.measurement import Change, Measurement, change_between
from lit_llm.evaluation.metrics import References
from lit_llm.evaluation.verdict import outcome_of
from lit_llm.inference.batching import Completion
from tests import tiny

LABELS = ["Account", "Billing", "Shipping"]


def measured(references, said):
    known = References(references)
    return {name: known.measure(name, [Completion(one, True) for one in said]).value for name in known.applicable}


@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_of_labels_are_those_of_torchmetrics(seed):
    draw = random.Random(seed)
    right = [0, 1, 2, *draw.choices(range(3), [6, 3, 1], k=40)]
    guessed = [number if draw.random() < 0.5 else draw.randrange(4) for number in right]
    spellings = draw.choices(["{}", " {}\n", "**{}.**"], k=len(right))
    said = [form.format([*LABELS, "I cannot say"][number]) for form, number in zip(spellings, guessed, strict=True)]
    references = [LABELS[number] for number in right]

    found = measured(references, said)

    pair = torch.tensor(guessed), torch.tensor(right)
    assert found["accuracy"] == pytest.approx(classification.multiclass_accuracy(*pair, 4, "micro").item())
    assert found["macro_f1"] == pytest.approx(classification.multiclass_f1_score(*pair, 4, "none")[:3].mean().item())
    assert found["exact_match"] == pytest.approx(np.mean(np.char.strip(said) == np.array(references)))
    confusion = References(references).confusion([Completion(one, True) for one in said])
    assert confusion == classification.multiclass_confusion_matrix(*pair, 4)[:3].tolist()


def test_chrf_is_that_of_torchmetrics():
    draw = random.Random(0)
    references, said = ([f"once more {tiny.words(draw, 12)}" for _ in range(12)] for _ in range(2))

    found = measured(references, said)

    each = [text.chrf_score([one], [[right]], n_word_order=0) for one, right in zip(said, references, strict=True)]
    assert found["chrf"] == pytest.approx(np.mean(each), abs=2e-3)  # it averages F-scores, and sacreBLEU their parts
    assert found.keys() == {"exact_match", "chrf", "never_stops"}


def test_json_is_judged_field_by_field():
    right = '{"city": "Oslo", "open": true, "tags": ["a", "b"]}'
    said = [
        '{"tags":["a","b"],"open":true,"city":"Oslo"}',
        '{"city": "Oslo", "open": 1, "tags": ["a"]}',
        right[:-1],
        "7",
    ]

    found = measured([right] * 4, said)

    assert (found["exact_match"], found["json_valid"], found["json_fields"]) == (0, 2 / 4, (1 + 2 / 4) / 4)


def test_tool_calls_are_judged_by_name_and_arguments():
    call = '<tool_call>\n{{"name": "{}", "arguments": {{"city": "{}"}}}}\n</tool_call>'.format
    said = [call("weather", "Oslo"), call("weather", "Rome"), call("weather", "Oslo") + "<tool_call>{", "It rains."]

    found = measured([call("weather", "Oslo")] * 4, said)

    assert (found["tool_call_valid"], found["tool_call_fields"]) == (2 / 4, (1 + 1 / 2) / 4)
    assert "json_valid" not in found


@pytest.mark.parametrize(
    "written",
    [
        'Let me see. <tool_call>{"name": "find", "arguments": "{\\"key\\": \\"x\\"}"}</tool_call>',
        '<|python_tag|>{"name": "find", "parameters": {"key": "x"}}',
        '[TOOL_CALLS][{"name": "find", "arguments": {"key": "x"}, "id": "a1b2c3d4e"}]',
        '[TOOL_CALLS]find[ARGS]{"key": "x"}',
        'to=functions.find<|channel|>commentary json<|message|>{"key": "x"}',
        "<tool_call>\n<function=find>\n<parameter=key>\nx\n</parameter>\n</function>\n</tool_call>",
    ],
)
def test_a_call_is_found_in_each_family_s_spelling(written):
    assert calls_in(written) == [{"name": "find", "arguments": {"key": "x"}}]


def test_reasoning_is_no_part_of_an_answer_and_a_row_without_a_reference_does_not_count():
    references = References(["<think>hm</think>\nyes", None, "no"])
    answers = [Completion("<think>so</think> yes", True), None, Completion("no, because", False)]

    assert references.measure("exact_match", answers).value == references.measure("never_stops", answers).value == 1 / 2


@pytest.mark.parametrize("function", [lambda said: 1, lambda *_: None, lambda *_: float("nan")])
def test_a_faulty_metric_of_one_s_own_is_named(function):
    with pytest.raises(UserError, match=r"the metric mine .*'said'"):
        References(["right"]).measure_own("mine", function, [Completion("said", True)])


@pytest.mark.parametrize("is_yes_or_no", [True, False])
def test_an_interval_holds_the_true_difference_about_as_often_as_it_says(is_yes_or_no, monkeypatch):
    monkeypatch.setattr("lit_llm.evaluation.measurement._RESAMPLES", 200)
    draw = np.random.default_rng(0)
    held = []
    for _ in range(200):
        ease = draw.uniform(0.1, 0.7, 60)
        values = [draw.random(60) < one if is_yes_or_no else draw.normal(one, 0.1) for one in (ease, ease + 0.2)]
        change = change_between(*(Measurement.mean(one.tolist()) for one in values))
        held.append(change.low <= 0.2 <= change.high)

    assert 0.9 <= np.mean(held) <= 0.99


@pytest.mark.parametrize(
    ("metric", "change", "outcome"),
    [
        ("exact_match", Change(0.5, 0.3, 0.7, 40), "better"),
        ("loss", Change(0.5, 0.3, 0.7, 40), "worse"),
        ("loss", Change(-0.5, -0.7, -0.3, 40), "better"),
        ("exact_match", Change(1.0, 0.3, 1.0, 6), "unclear"),
        ("exact_match", Change(0.1, -0.1, 0.3, 40), "unclear"),
        ("exact_match", Change(0.0, -0.01, 0.01, 4000), "same"),
    ],
)
def test_an_outcome_follows_from_the_interval_and_the_rows(metric, change, outcome):
    assert outcome_of(metric, change) == outcome


@pytest.mark.parametrize(
    ("answer", "headline"),
    [
        ("Room", "exact_match"),
        ("The parcel left our store this morning, as number", "chrf"),
        ("会议室", "exact_match"),
        ("您的包裹今天早上已经从仓库发出。单号是", "chrf"),
        ("お荷物は今朝倉庫から発送されました。番号は", "chrf"),
    ],
)
def test_sentences_are_judged_by_overlap_even_in_a_script_without_spaces(answer, headline):
    references = References([f"{answer} {number}" for number in range(3)])
    models = [ModelResult(name, name, [], np.zeros((3, 2))) for name in ("base", "run")]

    assert Evaluation("", None, references, models, []).headline == headline
