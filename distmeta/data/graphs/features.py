"""Describes each node by the graph's spectrum, and by the labels that are known."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import eigsh

from distmeta.data.graphs.tasks import NodeFeatures

_SHRINKAGE = 3  # A node's neighbours are joined by so many average ones.


def node_features(edges: sparse.csr_array, known: sparse.csr_array, size: int) -> NodeFeatures:
    """`known` is `[labels, nodes]`. Half precision is enough, and halves a large graph's model."""
    edges = edges * np.float32(1 / edges.data.mean())
    degrees, labels = edges.sum(1)[:, None], known.T.astype(np.float32)
    nearby = ((edges @ labels).toarray() - degrees * labels.mean(0)) / (degrees + _SHRINKAGE)
    parts = spectrum(edges, size), labels.toarray(), nearby, np.log(degrees)
    return NodeFeatures(*(x.astype(np.float16) for x in parts))


def spectrum(edges: sparse.csr_array, size: int) -> np.ndarray:
    """Each node's direction among the top eigenvectors, which are weighted by their eigenvalues.

    With the mean degree added to each, the top ones do not all go to small, loose pieces.
    """
    degrees = edges.sum(1)
    scale = sparse.diags_array((degrees + degrees.mean()) ** -0.5)
    values, vectors = eigsh(
        scale @ edges @ scale, min(size, len(degrees) - 1), which="LA", tol=1e-2, rng=0
    )
    directions = _unit((vectors * values.clip(0))[:, ::-1])
    return _unit(directions - directions.mean(0))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)
