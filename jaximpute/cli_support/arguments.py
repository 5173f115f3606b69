"""Parsing of options that take several values, as in ``--time Date Time``, and of ``--set``."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from jaximpute.errors import OptionError

HyperparametersOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        help="Hyperparameters of the network or its training, such as depth=2 learning_rate=1e-3.",
        metavar="NAME=VALUE ...",
        show_default=False,
    ),
]
_LITERALS = {"true": True, "false": False, "none": None}


class MultiValueCommand(TyperCommand):
    """A command whose list options take every value up to the next option.

    Typer reads one value for each occurrence of an option, so ``--time Date Time`` is expanded to
    ``--time Date --time Time``. If that would leave the command without its positional argument,
    the last value of one list is that argument.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Expand the list options in `args`, and parse the result."""
        list_options, has_positional = self._match_list_options(args)
        needs_positional = any(parameter.param_type_name == "argument" for parameter in self.params)
        if needs_positional and not has_positional:
            positional_index = _find_positional_index(args, list_options)
            if positional_index is not None:
                list_options[positional_index] = None

        expanded_args = []
        for argument, list_option in zip(args, list_options, strict=True):
            if list_option is not None:
                expanded_args.append(list_option)
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)

    def _match_list_options(self, args: Sequence[str]) -> tuple[list[str | None], bool]:
        """Find the arguments that are the second or a later value of a list option.

        Returns:
          For each argument, the flag of the list that it continues, or None; and whether any
          argument is positional.
        """
        option_by_flag = {}
        for parameter in self.params:
            if parameter.param_type_name == "option":
                option_by_flag.update(dict.fromkeys(parameter.opts, parameter))

        list_options: list[str | None] = [None] * len(args)
        current_list_option = None
        expects_value = False
        has_positional = False
        for index, argument in enumerate(args):
            if expects_value:
                expects_value = False
            elif argument in option_by_flag:
                option = option_by_flag[argument]
                expects_value = not getattr(option, "is_flag", False)
                current_list_option = argument if expects_value and option.multiple else None
            elif argument.startswith("--"):
                current_list_option = None
            elif current_list_option is not None:
                list_options[index] = current_list_option
            else:
                has_positional = True
        return list_options, has_positional


def parse_hyperparameters(assignments: list[str]) -> dict[str, Any]:
    """Parse the ``NAME=VALUE`` arguments of ``--set``.

    Args:
      assignments: The arguments. A value is a number, ``true``, ``false``, ``none``, several
        comma-separated numbers, or a string.

    Returns:
      The values by name.

    Raises:
      OptionError: If an argument has no name or no value.

    Example:
      >>> parse_hyperparameters(["depth=2", "anneal=false", "optimizer=adam"])
      {'depth': 2, 'anneal': False, 'optimizer': 'adam'}
    """
    hyperparameters = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if not name or not text:
            raise OptionError(f"--set takes NAME=VALUE, such as depth=2, not {assignment!r}.")
        try:
            hyperparameters[name] = ast.literal_eval(text)
        except (SyntaxError, TypeError, ValueError):
            hyperparameters[name] = _LITERALS.get(text.lower(), text)
    return hyperparameters


def _find_positional_index(args: Sequence[str], list_options: Sequence[str | None]) -> int | None:
    """Return the index of the list value that is most likely the input file, if there is one.

    Only the last value of a list qualifies. Values with a file extension take precedence, and then
    later ones.
    """
    next_options = [*list_options[1:], None]
    end_indices = [
        index
        for index, option in enumerate(list_options)
        if option is not None and next_options[index] != option
    ]
    file_indices = [index for index in end_indices if _has_file_extension(args[index])]
    return max(file_indices or end_indices, default=None)


def _has_file_extension(argument: str) -> bool:
    _, dot, extension = argument.rpartition(".")
    return bool(dot) and extension.isalpha()
