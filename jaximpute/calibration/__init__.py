"""Statistics of held-out errors, for series and curves: intervals and paired comparisons."""
