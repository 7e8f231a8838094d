"""The files of an evaluation: report.html, which needs no other file and no network, and predictions.jsonl."""

import base64
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from lit_llm.batch import CHOSEN
from lit_llm.evaluation import verdict
from lit_llm.evaluation.comparison import Evaluation
from lit_llm.inference.predictions import json_line
from lit_llm.storage import atomically

REPORT = "report.html"
PREDICTIONS = "predictions.jsonl"


def write_evaluation(evaluation: Evaluation, folder: Path) -> None:
    rows = [_row(evaluation, row) for row in range(evaluation.rows)]
    for name, text in ((PREDICTIONS, "".join(map(json_line, rows))), (REPORT, _page(evaluation, rows))):
        with atomically(folder / name) as path:
            path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _row(evaluation: Evaluation, row: int) -> dict[str, Any]:
    case = evaluation.exam.cases[row]
    models = []
    for model in evaluation.models:
        answer = model.answers[row]
        values = {name: one.of_row(row) for name, one in model.metrics.items() if name != "macro_f1"}
        metrics = {name: value for name, value in values.items() if value is not None}
        models.append({"name": model.name, "prediction": answer.text.strip() if answer else None, "metrics": metrics})
    return {
        "file": case.status.file,
        case.status.place: case.status.line,
        "prompt": evaluation.prompts[row],
        "reference": case.question.reference if case.question else None,
        **({"label": case.example.side == CHOSEN} if evaluation.exam.has_labels else {}),
        "models": models,
    }


def _page(evaluation: Evaluation, rows: list[dict[str, Any]]) -> str:
    """Users' text is escaped by Jinja, or travels as JSON and is set as the text of an element."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((files(__package__) / "report.html.jinja").read_text(encoding="utf-8"))
    references = evaluation.references
    runs = evaluation.models[1:]
    return template.render(
        evaluation=evaluation,
        runs=runs,
        words=verdict,
        verdicts=[verdict.verdict_on(run, evaluation) for run in runs],
        labels=list(references.labels.values()),
        confusions={
            model.name: references.confusion(model.answers) for model in evaluation.models if references.labels
        },
        plots={run.name: plot for run in runs if (plot := _loss_plot(Path(run.location)))},
        rows=[_shown_row(evaluation, number, row) for number, row in enumerate(rows)],
    )


def _shown_row(evaluation: Evaluation, number: int, row: dict[str, Any]) -> dict[str, Any]:
    answers = [
        {
            "text": entry["prediction"],
            "score": entry["metrics"].get(evaluation.headline),
            "isCut": bool(entry["metrics"].get("never_stops")),
            "trend": evaluation.trend(model, number),
        }
        for model, entry in zip(evaluation.models, row["models"], strict=True)
    ]
    where = evaluation.exam.cases[number].status.where
    if "label" in row:
        where += ", labelled good" if row["label"] else ", labelled bad"
    return {"where": where, "prompt": row["prompt"], "reference": row["reference"], "answers": answers}


def _loss_plot(export: Path) -> str | None:
    """The export's own picture, as the address of an image, in which no script can run."""
    file = export / "loss.svg"
    return f"data:image/svg+xml;base64,{base64.b64encode(file.read_bytes()).decode()}" if file.is_file() else None
