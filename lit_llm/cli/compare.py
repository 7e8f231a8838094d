"""`lit-llm evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from lit_llm import terminal
from lit_llm.cli import generating
from lit_llm.cli.flags import FlagParser
from lit_llm.errors import require

if TYPE_CHECKING:
    from lit_llm.evaluation.comparison import Evaluation


def evaluate(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    decoding = generating.decoding_of(given)
    require(given.limit is None or given.limit > 0, "--limit must be at least 1")
    require(len(set(given.runs)) == len(given.runs), "a run is named twice")

    from lit_llm.evaluation.comparison import evaluate_runs
    from lit_llm.evaluation.held_out import RowChoice
    from lit_llm.evaluation.metrics import own_metrics
    from lit_llm.evaluation.report import REPORT, write_evaluation
    from lit_llm.evaluation.verdict import verdict_on
    from lit_llm.quiet import quiet_libraries

    quiet_libraries()
    output = _output_folder(given)
    choice = RowChoice(given.data, given.split, given.limit, _data_changes(given))
    placement = generating.placement_of(given)
    with redirect_stdout(sys.stderr), generating.advising_smaller_batches(decoding):
        own = own_metrics(given.metric or [])
        evaluation = evaluate_runs(given.runs, choice, own, placement, decoding, given.trust_remote_code)
    write_evaluation(evaluation, output)
    verdicts = [verdict_on(run, evaluation) for run in evaluation.models[1:]]
    if given.json:
        print(json.dumps(evaluation.as_object() | {"verdicts": list(map(str, verdicts))}))
        return
    _print_metrics(evaluation)
    for verdict in verdicts:
        terminal.out.print(f"\n{terminal.visible(verdict.finding)}", style="bold")
        terminal.out.print(terminal.visible(verdict.evidence))
    terminal.out.print(terminal.visible(f"\nThe report is {output / REPORT}"))


def _parser() -> FlagParser:
    parser = FlagParser("evaluate", "Compare runs with their base model on held-out rows, and write a report.")
    add = parser.add_argument
    add("runs", nargs="+", metavar="run", help="run folders; the first decides the rows and the base model")
    add("--data", metavar="FILE", help="rows with answers, in place of the first run's held-out rows")
    add("--split", help="validation or test, by default the first that the run has; or the split of --data")
    add("--limit", type=int, help="evaluate on a sample of so many rows")
    add("--metric", action="append", metavar="MODULE.FUNCTION", help="a function of a prediction and its reference")
    add("--output", metavar="FOLDER", help="for the report and the answers; by default the first run's evaluation/")
    add("--json", action="store_true", help="print one JSON object")
    generating.add_generation_flags(parser, in_batches=True)
    return parser


def _output_folder(given: Namespace) -> Path:
    from lit_llm.evaluation.report import PREDICTIONS, REPORT
    from lit_llm.inference.predictions import require_not_input
    from lit_llm.inference.saved_run import SavedRun

    for name in given.runs:
        is_run = SavedRun.at(Path(name).expanduser())
        require(is_run, f"{name} is not the folder of a run, which has a config.yaml; for other models, use `predict`")
    first = SavedRun.at(Path(given.runs[0]).expanduser())
    assert first is not None
    output = Path(given.output).expanduser() if given.output else first.folder.evaluation
    require(not any(path.is_file() for path in (output, *output.parents)), f"--output {output} must be a folder")
    for name in (REPORT, PREDICTIONS):
        require_not_input(output / name, [given.data] if given.data else first.paths)
    return output


def _data_changes(given: Namespace) -> dict[str, Any]:
    """The flags, as data settings."""
    from lit_llm.inference.trained_model import TrainedModel

    changes: dict[str, Any] = {}
    if given.system is not None:
        changes["system_prompt"] = given.system
    if given.chat_template_kwargs is not None:
        changes["chat_template_kwargs"] = generating.template_kwargs_of(given)
    if given.format == "text":
        changes["chat_template"] = "none"
    for name in given.runs if given.format == "chat" else []:
        is_chat = TrainedModel.named(name).prompt_format == "chat"
        require(is_chat, f"--format chat: the rows of {name} are bare text, and no chats; remove that flag")
    return changes


def _print_metrics(evaluation: "Evaluation") -> None:
    from lit_llm.evaluation.verdict import interval

    base, *runs = evaluation.models
    lines = [["", base.name, *(title for run in runs for title in (run.name, "change (95% interval)"))]]
    for name, of_base in base.metrics.items():
        line = [name, f"{of_base.value:.3f}"]
        for run in runs:
            change = run.changes[name]
            line += [f"{run.metrics[name].value:.3f}", f"{change.value:+.3f} ({interval(change)})"]
        lines.append(line)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    terminal.out.print(terminal.visible(f"\n{terminal.counted(evaluation.rows, 'row')} {evaluation.description}"))
    for first, *cells in lines:
        aligned = [first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        terminal.out.print(terminal.visible("  ".join(aligned)))
