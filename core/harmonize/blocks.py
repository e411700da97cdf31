"""Solving a symmetric system with one dense block per photo, and one per pair of photos."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, SuperLU, cg, splu

MAX_ITERATIONS = 60


@dataclass(frozen=True)
class BlockSystem:
    diagonal: np.ndarray  # [N, K, K] float64
    pairs: np.ndarray  # [P, 2], each at most once
    couplings: np.ndarray  # [P, K, K] float32: rows of the pair's first photo, columns of its second

    def solve(self, right: np.ndarray, coarse: int) -> np.ndarray:
        """[N, K] for a right side [N, K].

        Each photo's first `coarse` unknowns are factorized, which carries a change down a long chain at
        once. The rest act only nearby, and are left to conjugate gradients.
        """
        photos, count = right.shape
        factors = self._factorized(min(coarse, count))
        if count <= coarse:
            return factors.solve(right.ravel()).reshape(photos, count)
        inverses = np.linalg.inv(self.diagonal)
        ends = self.pairs.T.ravel()
        to_photos = sparse.csr_array((np.ones(len(ends)), (ends, np.arange(len(ends)))), (photos, len(ends)))

        def multiply(flat: np.ndarray) -> np.ndarray:
            x = flat.reshape(photos, count, 1)
            first, second = x.astype(np.float32)[self.pairs.T]
            across = np.concatenate([self.couplings @ second, self.couplings.swapaxes(1, 2) @ first])
            return ((self.diagonal @ x)[..., 0] + to_photos @ across[..., 0]).ravel()

        def precondition(flat: np.ndarray) -> np.ndarray:
            x = flat.reshape(photos, count)
            result = (inverses @ x[..., None])[..., 0]
            result[:, :coarse] += factors.solve(x[:, :coarse].ravel()).reshape(photos, coarse)
            return result.ravel()

        matrix, guide = (LinearOperator((right.size,) * 2, f, dtype=float) for f in (multiply, precondition))
        return cg(matrix, right.ravel(), rtol=1e-4, maxiter=MAX_ITERATIONS, M=guide)[0].reshape(photos, count)

    def _factorized(self, count: int) -> SuperLU:
        photos = np.arange(len(self.diagonal))
        rows = np.concatenate([photos, self.pairs[:, 0], self.pairs[:, 1]])
        columns = np.concatenate([photos, self.pairs[:, 1], self.pairs[:, 0]])
        couplings = self.couplings[:, :count, :count]
        blocks = np.concatenate([self.diagonal[:, :count, :count], couplings, couplings.swapaxes(1, 2)])
        order = np.lexsort((columns, rows))
        starts = np.searchsorted(rows[order], np.arange(len(photos) + 1))
        matrix = sparse.bsr_array((blocks[order], columns[order], starts)).tocsc()
        return splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
