"""Inserts a row's features into its tokens, where the placeholder is.

Each frame is a negative id, drawn from a hash of all the row's features. So sequences share a video's frames exactly
when it is the same video, and whatever is keyed by tokens is keyed by the features too.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from torch import Tensor
from transformers import AddedToken, PreTrainedTokenizerBase

from lit_llm.batch import Tokens
from lit_llm.data.features import Features
from lit_llm.data.formats.cells import fold
from lit_llm.data.token_ids import any_of
from lit_llm.errors import RowError, require

ID_COLUMNS = ("vid", "video", "video_id", "feature_id", "features", "id")  # the first that a row has
NO_FEATURES = "no features"


@dataclass(frozen=True)
class Placeholder:
    features: Features
    text: str
    column: str | None
    own_tokenizer: PreTrainedTokenizerBase

    def __post_init__(self) -> None:
        require(self.text.strip(), "data.placeholder cannot be empty")

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Reads the placeholder as one token. The model's own tokenizer, which is exported, does not learn of it."""
        tokenizer = copy.deepcopy(self.own_tokenizer)
        tokenizer.add_tokens([AddedToken(self.text, normalized=False)])
        return tokenizer

    def fingerprint(self) -> list[Any]:
        return [self.features.fingerprint(), self.text, self.column]

    def id_column(self, fields: Mapping[str, Any]) -> str | None:
        columns = {fold(column): column for column in fields}
        names = [fold(self.column)] if self.column else ID_COLUMNS
        return next((columns[name] for name in names if name in columns), None)

    def columns(self, first_rows: Sequence[Mapping[str, Any]]) -> set[str]:
        """The columns that features are found by, in these rows or in later ones."""
        present = {fold(column) for fields in first_rows for column in fields}
        later = {fold(self.column)} if self.column else {*ID_COLUMNS} - present
        return {"meta", *later, *filter(None, map(self.id_column, first_rows))}

    def id_of(self, fields: Mapping[str, Any]) -> str | None:
        column = self.id_column(fields)
        value = fields[column] if column else None
        if isinstance(value, list | dict):
            raise RowError(f'"{column}" must hold one id, not a {type(value).__name__}')
        return None if value is None else str(value).strip() or None

    def filled(self, sides: list[list[Tokens]], id_: str | None) -> list[list[Tokens]]:
        """The row's sequences, with the placeholder replaced by one position a frame, outside the loss mask."""
        token = self.tokenizer.convert_tokens_to_ids(self.text)
        most = max(int((tokens.ids == token).sum()) for side in sides for tokens in side)
        if id_ is None and most:
            names = f'the column "{self.column}"' if self.column else f"any of the columns {', '.join(ID_COLUMNS)}"
            raise RowError(f"the row has {self.text}, but no feature id in {names}; see data.feature_column")
        if id_ is None:
            return sides
        if most != 1:
            found = "no" if not most else "more than one"
            raise RowError(f'the row has the features "{id_}", but {found} {self.text} to put them in; it needs one')
        frames = frame_ids(self.features[id_])
        return [[_spliced(tokens, token, frames) for tokens in side] for side in sides]


def frame_ids(frames: Tensor) -> np.ndarray:
    digest = xxhash.xxh3_128_digest(frames.contiguous().numpy().tobytes())
    return -1 - np.random.RandomState(np.frombuffer(digest, np.uint32)).randint(2**31 - 1, size=len(frames))


def length_within(ids: np.ndarray, limit: int) -> int:
    """`limit`, or less where that would cut between two frames."""
    return int(np.argmax(ids < 0)) if len(ids) > limit and ids[limit] < 0 else limit


def with_times(fields: dict[str, Any]) -> dict[str, Any]:
    """A row in which each time token of `meta`, such as `<s0>`, is spelled as a share of the duration, 00 to 99."""
    meta = fields.get("meta")
    if not isinstance(meta, dict) or not meta.get("token"):
        return fields
    try:
        times = {
            token: f"{min(max(round(100 * at / meta['duration']), 0), 99):02}"
            for token, at in meta["token"].items()
            if at is not None
        }
    except (LookupError, TypeError, ArithmeticError, ValueError, AttributeError):
        raise RowError('"meta" needs a "duration" above 0, and under "token" the seconds of each time token') from None
    tokens = any_of(times)

    def spelled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: spelled(one) for key, one in value.items()}
        if isinstance(value, list):
            return list(map(spelled, value))
        return tokens.sub(lambda found: times[found[0]], value) if isinstance(value, str) else value

    return spelled(fields)


def _spliced(tokens: Tokens, token: int, frames: np.ndarray) -> Tokens:
    for index in np.flatnonzero(tokens.ids == token):
        ids = np.insert(np.delete(tokens.ids, index), index, frames)
        loss_mask = np.insert(np.delete(tokens.loss_mask, index), index, np.zeros(len(frames), bool))
        return replace(tokens, ids=ids, loss_mask=loss_mask)
    return tokens
