"""Relations between columns that hold in every complete row.

`search` learns the `relations` in a fit, with `order_search` and `identity_search`. `projection`
enforces them on fills, intervals and draws, with `linear_system` for the identities.
"""
