import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lm_datamodules.evaluation.head import TiledModel
from lm_datamodules.evaluation.scorer import Share, score
from lm_datamodules.evaluation.windows import Windows

SEQ_LEN = 6
TABLE = torch.randn(9, 9, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
TOKENS = np.random.default_rng(0).integers(9, size=30)


def model(ids):
    """Causal, and sensitive to every token of its context."""
    assert ids.shape[1] <= SEQ_LEN
    return TABLE[ids].cumsum(1)


@st.composite
def spans(draw):
    start, length = draw(st.integers(0, 20)), draw(st.integers(1, SEQ_LEN + 1))
    return start, start + length, draw(st.integers(1, length))


@given(
    spans=st.lists(spans(), min_size=1, max_size=8),
    bos=st.sampled_from([None, 0, 8]),
    batch_size=st.integers(1, 4),
    ranks=st.integers(1, 4),
)
def test_ragged_windows_match_a_token_by_token_loop(spans, bos, batch_size, ranks):
    expected = []
    for start, stop, scored_from in spans:
        ids = torch.tensor(TOKENS[start:stop])
        if bos is not None:
            ids[0] = bos
        for i in range(scored_from, len(ids)):
            expected.append(-model(ids[None, :i])[0, -1].log_softmax(0)[ids[i]].item())

    windows = Windows(TOKENS, *np.array(spans).T, SEQ_LEN, bos)
    calls, parts = [], []
    for rank in range(ranks):
        calls.append(0)

        def counted(ids):
            calls[-1] += 1
            return model(ids)

        losses_of, share = TiledModel(counted).losses, Share(rank, ranks)
        parts.append(score(losses_of, windows, batch_size, torch.device("cpu"), share))

    assert len(set(calls)) == 1
    assert windows.targets()[1].tolist() == [
        i for a, b, first in spans for i in range(a + first, b)
    ]
    assert sum(parts)[0].tolist() == pytest.approx(expected)
