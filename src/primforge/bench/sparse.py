"""A sparse operand: entries at random places, and their product with a dense matrix in NumPy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import primforge as pf
from primforge.bench import fills
from primforge.bench.cases import Operand
from primforge.bench.reference.conversion import Array
from primforge.core.dtypes import DTYPES


class Entries(NamedTuple):
    """Row by row, and no two at one place."""

    shape: tuple[int, ...]
    values: Array
    rows: Array
    columns: Array

    @staticmethod
    def of(operand: Operand, name: str) -> Entries:
        (height, width), count = operand.shape, operand.count
        # Sorted draws may repeat. Moving each up by its rank parts them, and keeps them even.
        draws = fills.generator_for(name, count).integers(0, height * width - count + 1, count)
        rows, columns = np.divmod(np.sort(draws) + np.arange(count), max(1, width))
        values = np.empty(count, DTYPES[operand.dtype].numpy)
        fills.draw(operand.fill, name, operand.dtype, values.view(f"u{values.itemsize}"))
        return Entries(operand.shape, values, rows, columns)

    def tensor(self, operand: Operand, engine: pf.Engine) -> pf.Tensor:
        assert operand.encoding is not None
        indices = self.rows, self.columns
        if operand.encoding.name == "csr":
            lengths = np.bincount(self.rows, minlength=self.shape[0])
            indices = self.columns, np.concatenate([[0], np.cumsum(lengths)])
        stored = [each.astype(DTYPES[operand.index_dtype].numpy) for each in indices]
        return pf.asarray(pf.Tensor(operand.desc(), (pf.asarray(self.values), *stored)), engine)

    def dense(self) -> Array:
        matrix = np.zeros(self.shape, self.values.dtype)
        matrix[self.rows, self.columns] = self.values
        return matrix

    def transposed(self) -> Entries:
        return Entries(self.shape[::-1], self.values, self.columns, self.rows)

    def times(self, matrix: Array) -> Array:
        """In f64, a column at a time, so that only what the entries meet is widened."""
        result = np.empty((self.shape[0], matrix.shape[1]))
        factors = self.values.astype(np.float64)
        for number, column in enumerate(matrix.T):
            terms = factors * column[self.columns].astype(np.float64)
            result[:, number] = np.bincount(self.rows, terms, self.shape[0])
        return result
