"""`lit-llm export` and `lit-llm push`."""

import pkgutil
from dataclasses import fields
from pathlib import Path

from lit_llm.cli.flags import FlagParser
from lit_llm.errors import UserError, require
from lit_llm.export.options import ExportOptions

_OPTIONS = {field.name for field in fields(ExportOptions)}


def export(arguments: list[str]) -> None:
    given = _export_parser().parse_args(arguments)
    given.checkpoint = Path(given.checkpoint).expanduser()
    given.folder = Path(given.folder).expanduser()
    require(
        not (given.adapter and (given.dtype or given.quantize or given.gguf)),
        "--dtype, --quantize and --gguf are for a merged model; an adapter is written as it was trained",
    )
    require(not (given.adapter and given.merge_into), "--merge_into is for a merged model, and not for an adapter")
    options = ExportOptions(**{name: given[name] for name in _OPTIONS - {"model", "checkpoint"}})

    from lit_llm.checkpoint.resume import chosen
    from lit_llm.export.writing import require_vacant
    from lit_llm.quiet import quiet_libraries
    from lit_llm.run.export import export_checkpoint
    from lit_llm.run_folder import RunFolder

    quiet_libraries()
    run = RunFolder(given.checkpoint)
    require_vacant(given.folder, given.overwrite)
    path = chosen("last" if run.checkpoints.is_dir() else given.checkpoint, run)
    if given.tuning:
        _import(given.tuning)
    source = {"trust_remote_code": given.trust_remote_code}
    if given.pretrained:
        source["pretrained"] = given.pretrained
    export_checkpoint(path, given.folder, options, adapter=given.adapter, overwrite=given.overwrite, **source)


def push(arguments: list[str]) -> None:
    parser = FlagParser("push", "Upload an exported model or adapter to the hub.")
    parser.add_argument("folder", help="an export, or a run folder for its model")
    parser.add_argument("hub_repo", help="the repository, as owner/name")
    _add_options(parser, {"metrics_repo"})
    given = parser.parse_args(arguments)
    options = ExportOptions(hub_repo=given.hub_repo, metrics_repo=given.metrics_repo, public=given.public)

    from lit_llm.export.hub import is_export, publish

    folder = Path(given.folder).expanduser()
    publish(next(filter(is_export, (folder, folder / "model", folder / "adapter")), folder), options)


def _export_parser() -> FlagParser:
    parser = FlagParser("export", "Write a checkpoint as a transformers model.")
    add = parser.add_argument
    add("checkpoint", help="a checkpoint, or a run folder for its last one")
    add("folder", help="a new or empty folder")
    add("--adapter", action="store_true", help="write the LoRA adapter alone, for peft")
    add("--pretrained", help="where the run's base model is now, if it has moved")
    add("--tuning", metavar="MODULE.CLASS", help="the run's tuning, if it is one of your own")
    add("--trust_remote_code", action="store_true", help="allow the model to run code that comes with it")
    add("--overwrite", action="store_true", help="replace an earlier export in the folder")
    add("--no_compare", dest="compare", action="store_false", help="skip the check (by default compare=%(default)s)")
    _add_options(parser, {"dtype", "quantize", "merge_into", "gguf", "license", "hub_repo", "metrics_repo"})
    return parser


def _add_options(parser: FlagParser, names: set[str]) -> None:
    """Add these fields of `ExportOptions`, and `public` as a switch: jsonargparse would make it take a value."""
    parser.add_class_arguments(ExportOptions, skip=set(_OPTIONS - names), as_group=False)
    parser.add_argument("--public", action="store_true", help="make the repositories public")


def _import(path: str) -> None:
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"--tuning {path} cannot be imported ({error}); is its folder on PYTHONPATH?") from error
