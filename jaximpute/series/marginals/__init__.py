"""Fills, intervals and draws of variables with a point mass, such as rainfall or solar power.

A `distribution.Marginal` maps such a variable to a latent one, in which a point mass is a censored
value. A `model.MarginalModel` predicts each missing cell's latent value from its `features`, with a
regression that is fitted to the held-out cells. It needs only a fill, so it serves every method.
"""
