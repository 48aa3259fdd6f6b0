"""Block-sparse matrices, and their conversions."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from . import _native
from ._kinds import library_of, short_type_name

# A compiled graph can hold only tensors and numbers, so it names a matrix by its key.
MATRICES: weakref.WeakValueDictionary[int, Bsr] = weakref.WeakValueDictionary()
_keys = itertools.count()


class Bsr(_native.Bsr):
    """`Bsr(crow, col, values, shape)`: a block-sparse matrix in PyTorch's BSR form.

    Block row `r` has the blocks from `crow[r]` up to `crow[r + 1]`, and block `b` is in block column `col[b]`. Columns
    may be unsorted, and repeated columns add. The indices are validated and copied once. `values` has shape
    `[blocks, block rows, block columns]`, is not copied, and decides the device.
    """

    def __init__(self, crow: Any, col: Any, values: Any, shape: Sequence[int]) -> None:
        # Plain attributes, because `torch.compile` cannot look into native ones.
        self._key, self._rows, self._values = next(_keys), self.shape[0], values
        MATRICES[self._key] = self

    @property
    def values(self) -> Any:
        """The `[blocks, rows, columns]` array of values. It is not copied: change it in place, or assign another."""
        return self._values

    @values.setter
    def values(self, values: Any) -> None:
        self._set_values(values)
        self._values = values

    @classmethod
    def from_torch(cls, tensor: Any) -> Bsr:
        """The matrix of a 2-D `torch.sparse_bsr` tensor, sharing its values."""
        if str(getattr(tensor, "layout", None)) != "torch.sparse_bsr" or tensor.ndim != 2:
            raise TypeError("`tensor` must be a 2-D PyTorch tensor with the layout torch.sparse_bsr")
        return cls(tensor.crow_indices(), tensor.col_indices(), tensor.values(), tuple(tensor.shape))

    @classmethod
    def from_scipy(cls, matrix: Any) -> Bsr:
        """The matrix of a SciPy BSR array or matrix, sharing its values."""
        if getattr(matrix, "format", None) != "bsr":
            raise TypeError("`matrix` must be a SciPy sparse array in the BSR format: call tobsr() on it")
        blocks = int(matrix.indptr[-1])
        return cls(matrix.indptr, matrix.indices[:blocks], matrix.data[:blocks], matrix.shape)

    @classmethod
    def from_dense(cls, dense: Any, block: int | tuple[int, int]) -> Bsr:
        """The blocks of a matrix that hold anything but zeros, copied on the matrix's own device."""
        rows, cols = (block, block) if isinstance(block, int) else block
        if not hasattr(dense, "__dlpack__"):
            raise TypeError(f"`dense` must be an array, not {type(dense).__name__}")
        shape = tuple(dense.shape)
        if len(shape) != 2 or min(rows, cols) < 1 or shape[0] % rows or shape[1] % cols:
            raise ValueError(f"`dense` has shape {shape}, which is no whole number of blocks of {(rows, cols)}")
        grid = dense.reshape(shape[0] // rows, rows, shape[1] // cols, cols)
        library = library_of(type(dense))
        namespace = library.namespace(dense)
        block_rows, block_cols = namespace.where(library.occupied(grid))
        crow = namespace.searchsorted(block_rows, library.arange(dense, shape[0] // rows + 1))
        # Indexing may keep the source's order of axes, and the fastest kernels want packed values.
        values = grid[block_rows, :, block_cols].reshape(-1).reshape(-1, rows, cols)
        return cls(crow, block_cols, values, shape)

    def to_dense(self) -> Any:
        """The dense matrix, with repeated blocks added, as an array of the kind of `values`."""
        (rows, cols), values, crow, col = self.block, self.values, self.crow, self.col
        library = library_of(type(values))
        namespace = library.namespace(values)
        grid = (self.shape[0] // rows, self.shape[1] // cols)
        # Layer `i` lists, for each place of the grid, the `i`th block that is there, or else a block of zeros.
        layers = [[len(col)] * (grid[0] * grid[1])]
        for row in range(grid[0]):
            for index in range(crow[row], crow[row + 1]):
                place = row * grid[1] + col[index]
                if layers[-1][place] != len(col):
                    layers.append([len(col)] * len(layers[0]))
                next(layer for layer in layers if layer[place] == len(col))[place] = index
        zeros = namespace.zeros_like(library.empty(values, (1, rows, cols), short_type_name(values.dtype)))
        padded = namespace.concatenate([values, zeros])
        first, *rest = (padded[namespace.asarray(layer, dtype=int)] for layer in layers)
        return sum(rest, first).reshape(*grid, rows, cols).swapaxes(1, 2).reshape(self.shape)
