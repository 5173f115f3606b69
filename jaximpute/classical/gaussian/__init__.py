"""A stationary Gaussian process over all variables of a table.

The discrete cosine transform (DCT) along time makes its covariance block diagonal. `model` holds
the method. It resamples the rows to the nodes of a `grid`, transforms their values with a `scaler`,
fits a `prior` by `em`, and conditions on the observations with a `solver` for each of the
overlapping `segments`.
"""
