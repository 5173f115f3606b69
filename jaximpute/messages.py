"""Formatting that error messages and reports share."""

from collections.abc import Iterable


def format_truncated_list(items: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` of `items` with commas, and count the others.

    >>> format_truncated_list("abcde", max_count=2)
    'a, b and 3 more'
    """
    labels = [str(item) for item in items]
    joined = ", ".join(labels[:max_count])
    if len(labels) <= max_count:
        return joined
    return f"{joined} and {len(labels) - max_count:,} more"


def format_options(**options: object) -> str:
    """Format options as keyword arguments in backticks, which the commands rewrite as flags.

    >>> format_options(id=["site", "plot"], time=("year",))
    "`id=['site', 'plot'], time='year'`"
    """
    arguments = []
    for name, value in options.items():
        if isinstance(value, list | tuple):
            value = value[0] if len(value) == 1 else list(value)
        arguments.append(f"{name}={value!r}")
    return f"`{', '.join(arguments)}`"
