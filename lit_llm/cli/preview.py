"""`lit-llm preview`."""

import json
from functools import partial
from itertools import groupby, islice

import numpy as np
from lightning.pytorch.cli import LightningArgumentParser
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from lit_llm.batch import CHOSEN, Tokens
from lit_llm.cli.parsing import CommandLine
from lit_llm.data.packing import common_start
from lit_llm.data.prepared import Prepared
from lit_llm.data.store import Corpus
from lit_llm.errors import require
from lit_llm.terminal import counted, out, visible

_FRAME = -200  # what a frame is in JSON, as in LLaVA
_SIDES = ("chosen", "rejected")
_LABELS = ("good", "bad")
_EXAMPLES_PER_SOURCE = 3
_DROPPED_PER_SOURCE = 50
_TARGET_STYLE = "bold green"
_CONTEXT_STYLE = "dim"
_LABEL_STYLE = "magenta"


def _add_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("--limit", type=int | None, help="Show this many. By default a few a source, or all as JSON.")
    parser.add_argument("--dropped", action="store_true", help="Show the dropped rows, each with its reason.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object a line.")


def preview(arguments: list[str]) -> None:
    cli = CommandLine("preview", arguments, _add_options)
    options = cli.config
    module = cli.model
    data = cli.datamodule
    require(options.limit is None or options.limit >= 0, "--limit cannot be negative")
    module.settings.require_data_class(data)
    prepared = data.prepare(module.tokenizer, module.settings.max_positions)
    if not options.dropped:
        prepared.require_rows()
    few = _DROPPED_PER_SOURCE if options.dropped else _EXAMPLES_PER_SOURCE
    each = None if options.json or options.limit is not None else few
    entries = ((corpus, entry) for corpus in prepared.corpora for entry in _listed(corpus, options.dropped)[:each])
    count = 0
    for corpus, entry in islice(entries, options.limit):
        count += 1
        if options.json:
            print(json.dumps(_as_object(prepared, corpus, entry, data.pairs)))
        elif options.dropped:
            status = corpus.status(entry)
            out.print(visible(f"{status.where}: {status.dropped}" + (f" ({status.detail})" if status.detail else "")))
        else:
            _print_example(prepared, corpus, entry, data.pairs)
    if not options.json:
        _print_total(prepared, count, options.dropped)


def _print_total(prepared: Prepared, shown: int, dropped: bool) -> None:
    total = sum(len(_listed(corpus, dropped)) for corpus in prepared.corpora)
    more = "; --limit N shows more" if shown < total else ""
    legend = "" if dropped else Text.assemble(" Target tokens look ", _highlighted("like this"), ".")
    out.print(Text.assemble(f"{shown:,} of {counted(total, 'dropped row' if dropped else 'example')}{more}.", legend))


def _listed(corpus: Corpus, dropped: bool) -> np.ndarray:
    return np.flatnonzero(corpus.column("length") == 0) if dropped else corpus.kept


def _as_object(prepared: Prepared, corpus: Corpus, entry: int, pairs: bool) -> dict[str, object]:
    status = corpus.status(entry)
    if status.dropped:
        return status.as_object(corpus.name)
    sequences = [
        {"input_ids": np.where(one.ids < 0, _FRAME, one.ids).tolist(), "scored": one.loss_mask.astype(int).tolist()}
        | ({"side": _SIDES[one.side]} if pairs else {})
        for one in corpus.sequences(entry)
    ]
    features = {"features": status.feature_id} if status.feature_id else {}
    label = {"label": corpus.sequences(entry)[0].side == CHOSEN} if prepared.has_labels else {}
    return {"source": corpus.name, "row": status.row, "sequences": sequences} | label | features


def _print_example(prepared: Prepared, corpus: Corpus, entry: int, pairs: bool) -> None:
    tokenizer = prepared.encoder.template.tokenizer
    status = corpus.status(entry)
    sequences = corpus.sequences(entry)
    split = next(name for name, split in prepared.splits.items() if split.holds(corpus, entry))
    tokens = sum(len(one.ids) for one in sequences)
    targets = sum(int(one.loss_mask.sum()) for one in sequences)
    size = f"{counted(tokens, 'token')}, {counted(targets, 'target')}"
    size += f", labelled {_LABELS[sequences[0].side]}" if prepared.has_labels else ""
    size += f', with the features of "{status.feature_id}"' if status.feature_id else ""
    out.print(visible(f"── {status.where} ({split}): {size}{', truncated' if status.truncated else ''}"), style="bold")
    shared = min(common_start(sequences[0].ids, one.ids) for one in sequences) if pairs else 0
    if shared:
        out.print(f"· shared, and computed once: {counted(shared, 'token')}", style=_LABEL_STYLE)
        out.print(_coloured(sequences[0], tokenizer, 0, shared))
    for number, one in enumerate(sequences, start=1):
        if len(sequences) > 1:
            out.print(
                f"· {_SIDES[one.side]}" if pairs else f"· sequence {number} of {len(sequences)}", style=_LABEL_STYLE
            )
        out.print(_coloured(one, tokenizer, shared, len(one.ids)))
    out.print()


def _coloured(sequence: Tokens, tokenizer: PreTrainedTokenizerBase, start: int, end: int) -> Text:
    def decoded(length: int) -> str:
        # Each run is decoded with what precedes it, on which its leading space or a split character may depend.
        runs = [list(run) for _, run in groupby(sequence.ids[:length].tolist(), lambda id_: id_ < 0)]
        plain = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        return "".join(f"⟨{counted(len(run), 'frame')}⟩" if run[0] < 0 else plain(run) for run in runs).rstrip("\ufffd")

    text = Text()
    for is_target, run in groupby(sequence.loss_mask[start:end]):
        stop = start + len(list(run))
        piece = visible(decoded(stop)[len(decoded(start)) :])
        text.append(_highlighted(piece) if is_target else Text(piece, _CONTEXT_STYLE))
        start = stop
    return text


def _highlighted(piece: str) -> Text:
    return Text(piece, _TARGET_STYLE) if out.color_system and not out.no_color else Text(f"⟦{piece}⟧")
