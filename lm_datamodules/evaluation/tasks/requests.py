"""A task's requests as token ids, split and truncated as the harness does."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from ...cache import digest_of, make_cache_folder
from ...errors import UserError
from ...storage import locate
from ...tokenization import Tokenizer
from ..windows import Ints
from .harness import Task

_QUESTIONS_AT_ONCE = 256


class Request(NamedTuple):
    """What the model reads, and the targets of the last positions of that."""

    inputs: Ints
    targets: Ints


def requests_of(
    task: Task, indices: Sequence[int], tokenizer: Tokenizer, cache: Path, seq_len: int
) -> list[Request]:
    """Those of some questions, in order. A context that does not fit loses its start."""
    ids, spans = tokenized(task, tokenizer, cache)
    bounds = np.cumsum([0, *(len(question.continuations) for question in task.questions)])
    requests = []
    for index in indices:
        for start, stop, first, last in spans[bounds[index] : bounds[index + 1]].tolist():
            if start == stop or not 0 < last - first <= seq_len:
                raise UserError(
                    f'Question {index} of "{task.name}" has a context of {stop - start} tokens and '
                    f"a continuation of {last - first}. Neither may be empty, and a continuation "
                    f"must fit in {seq_len} tokens. Check the task, or score with a longer context."
                )
            inputs = np.concatenate([ids[start:stop], ids[first : last - 1]])[-seq_len:]
            requests.append(Request(inputs, ids[first:last]))
    return requests


def tokenized(task: Task, tokenizer: Tokenizer, cache: Path) -> tuple[Ints, Ints]:
    """Ids, and where each request's context and continuation start and stop in them. Cached."""
    specials = [tokenizer.prefix, tokenizer.suffix, tokenizer.bos_id, tokenizer.eos_id]
    path = cache / "tasks" / f"{digest_of([task.key, tokenizer.digest, specials])}.npz"
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as saved:
        return saved["ids"], saved["spans"]
    pieces: list[Ints] = []
    spans: list[int] = []
    size = 0
    for start in range(0, len(task.questions), _QUESTIONS_AT_ONCE):
        questions = task.questions[start : start + _QUESTIONS_AT_ONCE]
        pairs = [pair for question in questions for pair in question.requests()]
        places: dict[bytes, int] = {}  # A context that choices share is kept once.
        for piece in (piece for pair in _encode(pairs, tokenizer) for piece in pair):
            if (place := places.setdefault(piece.tobytes(), size)) == size:
                pieces.append(piece)
                size += len(piece)
            spans += [place, place + len(piece)]
    ids, table = np.concatenate(pieces), np.reshape(spans, (-1, 4))
    with suppress(OSError):  # a cache that is read-only
        make_cache_folder(path.parent)
        with locate(path).write() as file:
            np.savez(file, ids=ids, spans=table)
    return ids, table


def _encode(pairs: list[tuple[str, str]], tokenizer: Tokenizer) -> list[tuple[Ints, Ints]]:
    """A continuation is what the whole text has beyond as many tokens as the context has alone."""
    first = tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    marker = () if first is None else tokenizer.decode([first])
    # Only a context that is all space still ends with it.
    texts = list({text for c, rest in pairs for text in (c.rstrip(), c + rest)})
    ids, offsets = tokenizer.encode_batch(texts)
    bare = {text: ids[a:b] for text, (a, b) in zip(texts, pairwise(offsets), strict=True)}

    def joined(*parts: ArrayLike) -> Ints:
        return np.concatenate([np.asarray(part, np.int32) for part in parts])

    def in_full(text: str) -> Ints:
        if text.startswith(marker):
            return joined(bare[text])
        return joined(tokenizer.prefix, bare[text], tokenizer.suffix)

    encoded = []
    for context, continuation in pairs:
        if context:
            head, whole = in_full(context.rstrip()), in_full(context + continuation)
        elif first is None:
            raise UserError(
                f"A question has no context, and the tokenizer {tokenizer.name} has no BOS or EOS "
                "to stand for one. Pass a tokenizer that has one, or another task."
            )
        else:
            head, own = joined([first]), bare[continuation]
            whole = joined([] if first in own[:1] else head, own)
        encoded.append((head, whole[len(head) :]))
    return encoded
