"""Runs Gemm, BatchedGemm, BsrAddmm and CacheLookup on NumPy arrays, and checks each result."""

import numpy as np
import polygemm

a = np.array([[1, 2], [3, 4]], np.float32)
b = np.array([[5, 6], [7, 8]], np.float32)
bias = np.array([-20, -20], np.float32)
np.testing.assert_array_equal(polygemm.gemm(a, b, input=bias, activation="relu"), [[0, 2], [23, 30]])

pair = np.stack([a, b])
np.testing.assert_array_equal(polygemm.gemm(pair, b), pair @ b)

sparse = polygemm.Bsr(crow=[0, 0, 2], col=[0, 1], values=pair, shape=(4, 4))
np.testing.assert_array_equal(polygemm.bsr_addmm(None, sparse, a.reshape(4, 1)), [[0], [0], [44], [64]])

tags = np.array([[1], [5], [3], [2]], np.int64)
np.testing.assert_array_equal(polygemm.cache_lookup(np.array([5, 7, 2]), tags), [1, -1, 3])
print("all four ops are right")
