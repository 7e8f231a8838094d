"""`lit-llm predict`."""

from pathlib import Path

from lit_llm.cli import generating
from lit_llm.cli.flags import FlagParser
from lit_llm.errors import UserError, require

_READING_FLAGS = ("subset", "split", "encoding", "delimiter")


def predict(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    decoding = generating.decoding_of(given)

    from lit_llm.data.source import listed
    from lit_llm.inference.predicting import predict_rows
    from lit_llm.inference.predictions import is_same_file, require_writable
    from lit_llm.inference.prompt_rows import PromptReader, read_rows
    from lit_llm.inference.trained_model import TrainedModel
    from lit_llm.model.config import max_positions
    from lit_llm.quiet import quiet_libraries

    quiet_libraries()
    (source,) = listed([{"path": given.input, **{name: given[name] for name in _READING_FLAGS}}], "the input")
    rows = read_rows(source)
    output = Path(given.output).expanduser()
    require_writable(output, rows)
    placement = generating.placement_of(given)
    trained = TrainedModel.named(given.model, given.trust_remote_code)
    if trained.run and any(is_same_file(output, path) for path in trained.run.paths):
        raise UserError(f"{output} holds the data of {given.model}, which would be lost; choose another output")
    needs_features = trained.source.projector_file is not None
    require(not needs_features, f"{given.model} takes features, which only `lit-llm generate --features` can give it")
    settings = trained.run.column_settings if trained.run else []
    if given.prompt:
        settings = [{"format": "prompt_completion", "columns": {"prompt": given.prompt}}]
    prompter = generating.prompter_of(given, trained)
    reader = PromptReader.of(rows, settings, prompter, max_positions(trained.source.config))
    with generating.advising_smaller_batches(decoding):
        predict_rows(trained, rows, reader, output, placement, decoding)


def _parser() -> FlagParser:
    parser = FlagParser("predict", "Answer each row of a file. After an interruption, the same command goes on.")
    add = parser.add_argument
    add("model", help=generating.MODEL_HELP)
    add("input", help="the rows, in any file that training reads; they need no answers")
    add("output", help="a .jsonl or .csv file for the same rows, with a `prediction` column")
    add("--prompt", help="the prompt's column, or a template such as '{Subject}: {Message}'; by default as trained")
    add("--subset", help="the workbook's sheet, or the hub data set's configuration")
    add("--split", help="the split, of a folder or hub data set that has several")
    add("--encoding", help="the input's text encoding, where it should not be guessed")
    add("--delimiter", help="what separates the input's cells, where it should not be guessed")
    generating.add_generation_flags(parser, in_batches=True)
    return parser
