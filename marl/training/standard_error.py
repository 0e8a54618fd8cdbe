"""The cluster-robust standard error of a mean over episodes that may share random draws."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def sum_by_cluster(samples: NDArray[np.float64], clusters: ArrayLike | None) -> NDArray[np.float64]:
    """Sum `samples` `[..., sample]` within each cluster, giving `[..., cluster]`.

    Args:
        samples: The values to sum.
        clusters: `[sample]`: the cluster label of each sample. With None, each sample is its own cluster.
    """
    if clusters is None:
        return samples
    labels = np.asarray(clusters)
    order = labels.argsort(kind="stable")
    _, start_indices = np.unique(labels[order], return_index=True)
    return np.add.reduceat(samples[..., order], start_indices, axis=-1)


def compute_standard_error(samples: ArrayLike, clusters: ArrayLike | None = None) -> tuple[NDArray[np.float64], int]:
    """Compute the cluster-robust standard error of the mean over the last axis.

    Args:
        samples: `[..., sample]`.
        clusters: `[sample]`: a label that is equal for samples that share a random draw. With None, all samples are
            independent and the result is the usual `std / sqrt(n)`.

    Returns:
        The standard error `[...]`, which is infinite for a single cluster, and its degrees of freedom.
    """
    values = np.asarray(samples, dtype=float)
    residuals = sum_by_cluster(values - values.mean(-1, keepdims=True), clusters)
    cluster_count = residuals.shape[-1]
    if cluster_count < 2:
        return np.full(values.shape[:-1], np.inf), 0
    variance_of_sum = np.square(residuals).sum(-1) * cluster_count / (cluster_count - 1)
    return np.sqrt(variance_of_sum) / values.shape[-1], cluster_count - 1
