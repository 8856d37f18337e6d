"""The log-likelihoods of requests, with the tokens that they start with computed once.

Sorted requests are merged into prefix trees, one to a row. A mask lets each token see only its
ancestors, and its position is its depth. A model that does not heed both gets plain rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...loading.batches import IGNORED
from ...model.losses import in_float64
from ...model.models import find_transformer
from ..head import losses_at
from ..reference import LogitsOf
from ..scorer import Scorer
from ..windows import Floats, Ints
from .requests import Request

# Attention costs the square of a row's width, so a row is this wide, plus a multiple of what its
# requests share.
_WIDTH, _PER_SHARED_TOKEN = 128, 3
_CPU_BATCH, _ACCELERATOR_BATCH = 2048, 8192
# Of its batch's width. A shorter row starts the next batch.
_LEAST_FILLED = 0.9
_PROBED_TARGETS = 16
# In place of the losses of a call that raised.
_FAILED = -1.0


@dataclass
class Row:
    """A tree in depth-first order, a request at a time. `owners` are the targets' requests."""

    size: int = 0
    ids: list[Ints] = field(default_factory=list)
    depths: list[Ints] = field(default_factory=list)
    places: list[Ints] = field(default_factory=list)
    targets: list[Ints] = field(default_factory=list)
    owners: list[Ints] = field(default_factory=list)
    # The places of the latest request's tokens.
    path: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, number: int, request: Request, shared: int) -> None:
        """Take in a request whose first `shared` tokens are those of the one before."""
        new, count = request.inputs[shared:], len(request.targets)
        self.path = np.append(self.path[:shared], self.size + np.arange(len(new)))
        self.size += len(new)
        self.ids.append(new)
        self.depths.append(shared + np.arange(len(new)))
        self.places.append(self.path[-count:].copy())
        self.targets.append(request.targets)
        self.owners.append(np.full(count, number))


@dataclass
class Forest:
    """The requests of some questions of a task, and their rows, which are laid out on first use."""

    name: str
    questions: list[int]
    requests: list[Request]
    seq_len: int

    @cached_property
    def trees(self) -> list[Row]:
        return self._rows(may_branch=True)

    @cached_property
    def chains(self) -> list[Row]:
        """Requests share a row only if one starts with all of the other."""
        return self._rows(may_branch=False)

    def _rows(self, may_branch: bool) -> list[Row]:
        rows: list[Row] = []
        last = np.zeros(0, np.int64)
        for number, request in sorted(enumerate(self.requests), key=lambda r: r[1][0].tobytes()):
            ids, common = request.inputs, min(len(last), len(request.inputs))
            shared = int(np.append(ids[:common] != last[:common], True).argmax())
            room = min(_WIDTH + _PER_SHARED_TOKEN * shared, self.seq_len) if may_branch else 0
            if not rows or (shared < rows[-1].size and rows[-1].size + len(ids) - shared > room):
                rows.append(Row())
            rows[-1].add(number, request, shared if rows[-1].size else 0)
            last = ids
        return sorted(rows, key=lambda row: -row.size)


class RequestScorer:
    """Scores forests with a scorer's model and its reference, inside `running`.

    Attributes:
        shares_contexts: Whether both were found to give on a tree what they give on plain rows.
    """

    _call: Callable[..., Tensor]

    def __init__(self, scorer: Scorer, batch_tokens: int | None) -> None:
        self._scorer, self._width, self._is_probing = scorer, 0, False
        usual = _CPU_BATCH if scorer.device.type == "cpu" else _ACCELERATOR_BATCH
        self._batch_tokens, self.shares_contexts = batch_tokens or usual, False

    @contextmanager
    def running(self, forests: Sequence[Forest]) -> Iterator[None]:
        """Measure what the models allow, at the sizes of these forests."""
        # Rows have many widths, and a compiled model would be compiled again for them.
        with torch.compiler.set_stance("force_eager"), self._scorer.running(self._measure) as call:
            self._call, self._is_probing = call, True
            self._probe(forests)
            self._is_probing = False
            yield

    def score(self, forest: Forest) -> Floats:
        """`[models, requests, 2]`: the log-likelihood, and how many targets are not the likeliest.

        The batches are the same on any number of ranks, and so is their rounding.
        """
        scorer, batches = self._scorer, [list[Row]()]
        for row in forest.trees if self.shares_contexts else forest.chains:
            if (batch := batches[-1]) and (
                (len(batch) + 1) * (self._width or batch[0].size) > self._batch_tokens
                or row.size < _LEAST_FILLED * batch[0].size
            ):
                batches.append([])
            batches[-1].append(row)
        sums = np.zeros((len(forest.requests), 2 if scorer.reference is None else 4))
        title = f"Task {forest.name}" if scorer.shows_progress else None
        for indices in scorer.share.batches(len(batches), 1, title, "batch"):
            # A rank that has run out repeats a row, unscored.
            rows = batches[indices[0]] if len(indices) else batches[-1][-1:]
            found = self._run(rows, as_trees=any(row.size > len(row.path) for row in rows))
            if len(indices):
                np.add.at(sums, np.concatenate([one for row in rows for one in row.owners]), found)
        return self._total(sums).reshape(len(sums), -1, 2).swapaxes(0, 1) * [-1, 1]

    def _total(self, values: Floats) -> Floats:
        device = "cpu" if self._scorer.device.type == "mps" else self._scorer.device
        return self._scorer.share.total(torch.from_numpy(values).to(device)).cpu().numpy()

    def _run(self, rows: list[Row], as_trees: bool) -> Floats:
        """`[targets, 2 × models]`, row after row."""
        targets = _padded([row.targets for row in rows], IGNORED)
        arrays = [_padded([row.ids for row in rows], 0, self._width), targets]
        arrays.append(_padded([row.places for row in rows], 0))
        if as_trees:
            arrays.append(_padded([row.depths for row in rows], 0, self._width))
        found = self._call(*(torch.from_numpy(one).to(self._scorer.device) for one in arrays))
        return np.asarray(in_float64(found).cpu().numpy()[targets != IGNORED])

    def _measure(
        self, models: list[LogitsOf], ids: Tensor, targets: Tensor, places: Tensor, *depths: Tensor
    ) -> Tensor:
        layout = (_ancestors(depths[0]), depths[0]) if depths else ()
        try:
            return torch.cat([losses_at(one(ids, *layout), targets, places) for one in models], -1)
        except Exception:
            # Caught here, so that a sharded model's wrapper ends its call. A fault that is not the
            # probe's will come up again.
            if not self._is_probing:
                raise
            return torch.full((*targets.shape, 2 * len(models)), _FAILED)

    def _probe(self, forests: Sequence[Forest]) -> None:
        """Score a branch on a plain row, and again behind another branch.

        The tree is as wide and as deep as any, so that a sliding window shows.
        """
        seq_len, requests = forests[0].seq_len, [r for one in forests for r in one.requests]
        count, depth = (
            min(_PROBED_TARGETS, max(seq_len // 4, 1)),
            max(len(r.inputs) for r in requests),
        )
        width = min(max(depth + count, 4 * count, *(f.trees[0].size for f in forests)), seq_len)
        trunk = max(min(depth, width - count) - count, count)
        text = np.resize(np.concatenate([r.inputs for r in requests[:width]]), width + 1)
        branch = Request(text[: trunk + count], text[trunk + 1 : trunk + count + 1])
        plain, tree = Row(), Row()
        plain.add(0, branch, 0)
        tree.add(0, Request(text[:trunk], text[:1]), 0)
        for start in range(trunk + count, width, count):
            other = np.append(text[:trunk], text[start:width][:count][::-1])
            tree.add(0, Request(other, text[:1]), trunk)
        tree.add(0, branch, trunk)

        def losses(row: Row, as_tree: bool) -> Floats:
            return self._run([row], as_tree)[-count:, ::2]

        def anywhere(is_so: Any) -> bool:
            return bool(self._total(is_so.astype(float)).any())

        for self._width in (0, seq_len):  # A model may take only whole windows.
            if not anywhere((right := losses(plain, False)) == _FAILED):
                break
        else:
            self._width = 0
            return
        # Other kernels misread such a mask, and on a GPU their error cannot be caught.
        found = filter(None, map(find_transformer, self._scorer.networks))
        if count < 2 or any(n.config._attn_implementation not in ("eager", "sdpa") for n in found):
            return
        error, allowed = abs(losses(tree, True) - right).mean(0), 2e-5
        if anywhere(~(error <= allowed)):
            # Rounding is told from a fault by how wrong the row is with no mask.
            is_rough = "16" in (self._scorer.provenance()["precision"] or "")
            is_rough |= torch.get_float32_matmul_precision() != "highest"
            allowed += abs(losses(tree, False) - right).mean(0) * (0.05 if is_rough else 1e-3)
        self.shares_contexts = not anywhere(~(error <= allowed))


def _padded(rows: list[list[Ints]], padding: int, width: int = 0) -> Ints:
    joined = list(map(np.concatenate, rows))
    array = np.full((len(rows), width or max(map(len, joined))), padding, np.int64)
    for padded, row in zip(array, joined, strict=True):
        padded[: len(row)] = row
    return array


def _ancestors(depths: Tensor) -> Tensor:
    """`[rows, 1, tokens, tokens]`: each token sees those whose subtree has not ended before it."""
    places = torch.arange(depths.shape[1], device=depths.device)
    closes = (depths[:, None, :] <= depths[:, :, None]) & (places > places[:, None])
    ends = torch.where(closes.any(2), closes.byte().argmax(2), len(places))
    return ((places <= places[:, None]) & (places[:, None] < ends[:, None, :]))[:, None]
