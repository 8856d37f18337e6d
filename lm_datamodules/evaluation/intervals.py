"""How sure a mean over tokens is, when neighbouring tokens move together."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .windows import Ints

_LEVEL = 0.95


class Estimate(NamedTuple):
    """A mean. With one window, nothing can be said of its error."""

    mean: float
    stderr: float | None = None
    interval: list[float] | None = None


def clustered_mean(sums: NDArray[np.float64], counts: Ints, clusters: Ints) -> Estimate:
    """The mean per target, from each window's sum, its count of targets and its cluster.

    The error is the leave-one-cluster-out jackknife's, with Bell and McCaffrey's degrees of
    freedom. For clusters of one size, that is the plain t interval of their means.
    """
    sums, counts, clusters = sums[counts > 0], counts[counts > 0], clusters[counts > 0]
    if not np.isfinite(sums).all():
        return Estimate(sum(sums.tolist()))
    mean = float(sums.sum() / counts.sum())
    names, members = np.unique(clusters, return_inverse=True)
    if len(names) == 1:
        members = np.arange(len(sums))  # Within one document, only its windows can be compared.
    sizes = np.bincount(members, counts)
    if len(sizes) < 2:
        return Estimate(mean)
    shifts = np.bincount(members, sums - mean * counts) / (sizes.sum() - sizes)
    stderr = math.sqrt(np.square(shifts).sum() * (len(sizes) - 1) / len(sizes))
    shares = sizes / sizes.sum()
    pulls = shares**2 / (1 - shares)
    freedom = 1 / (np.square(shares).sum() + pulls.sum() ** 2 - np.square(pulls).sum())
    margin = _student_quantile(max(freedom, 1.0)) * stderr
    return Estimate(mean, stderr, [mean - margin, mean + margin])


def _student_quantile(freedom: float) -> float:
    """With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL * mass[-1], mass, edges))
