"""Entmax attention over long sequences, for alpha 2 and 1.5, in four kernels that store no scores.

A weight is ``(factor * max(score - threshold, 0)) ** exponent``, with ``score = query . key`` and
an exponent of 1 or 2. Each warpgroup keeps 64 rows of one head in shared memory, and streams tiles
of the other operand:

1. The bound kernel computes the elementwise maximum of all key tiles' scores. That is a subset of
   each row, so its threshold is a lower bound. The bound is tight, since few of a row's largest
   scores share a column. One Newton step over all keys then improves it, and records which segments
   of keys still have any weight.
2. The output kernel finishes Newton's method and sums the values, over only those segments.
3. One backward kernel sums the gradients of the queries over the same segments, and another sums
   those of the keys and values.
"""
