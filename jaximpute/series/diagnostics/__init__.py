"""Gaps whose fill would have no support in the data.

`gap_rules.GapRules` is fitted once, from the tests in `absence`, `backlog`, `resets` and `jumps`.
`reasons` names the outcomes, and lists them for `Imputer.diagnose`.
"""
