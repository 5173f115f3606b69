"""Series methods that train no network, in float64 NumPy."""
