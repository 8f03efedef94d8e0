"""Pairwise similarity of subnodes, and selection of their nearest neighbours."""

from collections.abc import Iterable, Sequence

import numpy as np

from cellfed import Subnode, Weights
from cellfed_core.config.schema.federation import Personalization
from cellfed_core.protocol.layout import Vector

# Above this subnode count, sketches are compared instead of full vectors.
MAX_EXACT_SUBNODES = 64
BLOCK_ROW_COUNT = 256


def compute_signatures(offsets: Sequence[Weights]) -> list[Vector]:
    """Return one vector per offset: its flattened values, or its sketch above `MAX_EXACT_SUBNODES` offsets."""
    return [offset.flat() if len(offsets) <= MAX_EXACT_SUBNODES else offset.sketch for offset in offsets]


class GramMatrix:
    """Inner products of `vectors`, computed one block of rows at a time. Shorter vectors are zero-padded."""

    def __init__(self, vectors: Sequence[Vector], centred: bool = False) -> None:
        self._matrix = np.zeros((len(vectors), max(map(len, vectors))), np.float32)
        for row, vector in zip(self._matrix, vectors, strict=True):
            row[: len(vector)] = vector
        if centred:
            self._matrix -= self._matrix.mean(axis=0)
        self.squared_norms = np.einsum("ij,ij->i", self._matrix, self._matrix).astype(float) + 1e-30
        self._norms = np.sqrt(self.squared_norms).astype(np.float32)
        self._block: dict[int, Vector] = {}
        self._expected_positions: dict[int, int] = {}
        self._expected_indices: list[int] = []
        self.expect_rows(range(len(vectors)))

    def expect_rows(self, indices: Iterable[int]) -> None:
        """Form the blocks from `indices`, in that order, so that no other row is computed."""
        self._expected_indices, self._block = list(indices), {}
        self._expected_positions = {index: position for position, index in enumerate(self._expected_indices)}

    def compute_cosines(self, index: int) -> Vector:
        """Return the cosine similarity of vector `index` to every vector."""
        cosines: Vector = self._compute_inner_products(index) / (self._norms[index] * self._norms)
        return cosines

    def compute_squared_distances(self, index: int) -> Vector:
        """Return the squared Euclidean distance from vector `index` to every vector."""
        distances: Vector = np.maximum(
            self.squared_norms[index] + self.squared_norms - 2 * self._compute_inner_products(index), 0
        )
        return distances

    def _compute_inner_products(self, index: int) -> Vector:
        if index not in self._block and len(self._matrix) <= BLOCK_ROW_COUNT:
            self._block = dict(enumerate(self._matrix @ self._matrix.T))
        elif index not in self._block:
            start = self._expected_positions.get(index)
            indices = [index] if start is None else self._expected_indices[start : start + BLOCK_ROW_COUNT]
            self._block.clear()  # frees the previous block first
            self._block = dict(zip(indices, self._matrix[indices] @ self._matrix.T, strict=True))
        return self._block[index]


def find_nearest(scores: Vector, index: int, count: int) -> Vector:
    """Return the indices of the `count` highest `scores`, excluding `index`, in ascending order."""
    costs, count = -scores, min(count, len(scores) - 1)
    costs[index] = np.inf
    return np.sort(costs.argpartition(count)[:count])


class SimilarityIndex:
    """Finds each subnode's neighbours and their weights, softmax_k(sharpness * similarity(p, k) + log n_k)."""

    centred = False

    def __init__(self, subnodes: Sequence[Subnode], vectors: Sequence[Vector], settings: Personalization) -> None:
        self._gram, self._settings = GramMatrix(vectors, self.centred), settings
        self._ids = [subnode.id for subnode in subnodes]
        self._indices = {subnode_id: index for index, subnode_id in enumerate(self._ids)}
        self._log_samples = np.log([subnode.samples for subnode in subnodes], dtype=np.float32)
        self._expected_ids: Sequence[str] = ()

    def expect_subnodes(self, subnode_ids: Sequence[str]) -> None:
        """Prepare for queries of `subnode_ids` in that order. Repeating the call with the same object is free."""
        if subnode_ids is not self._expected_ids and subnode_ids:
            self._expected_ids = subnode_ids
            self._gram.expect_rows(self._indices[name] for name in subnode_ids if name in self._indices)

    def compute_similarities(self, index: int) -> Vector:
        """Return the similarity of the subnode at `index` to every subnode."""
        if self._settings.similarity == "cosine":
            return self._gram.compute_cosines(index)
        # Scale the squared distances so that `similarities` equals the cosine when all norms are equal.
        similarities: Vector = 1 - self._gram.compute_squared_distances(index) / (2 * self._gram.squared_norms.mean())
        return similarities

    def compute_neighbour_weights(self, subnode: Subnode) -> dict[str, float]:
        """Return the mixing weight of each neighbour of `subnode`, by id. The weights sum to 1."""
        index = self._indices[subnode.id]
        scores = self._settings.sharpness * self.compute_similarities(index) + self._log_samples
        neighbour_indices = find_nearest(scores, index, self._settings.neighbours)
        top_scores, ids = scores[neighbour_indices], [self._ids[k] for k in neighbour_indices.tolist()]
        weights = np.exp(top_scores - top_scores.max(initial=-np.inf), dtype=float)
        return dict(zip(ids, (weights / weights.sum()).tolist(), strict=True))
