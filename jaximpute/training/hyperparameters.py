"""Hyperparameters: flat names for the fields of a model, its recipe, optimiser and `GapMix`."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from jaximpute.errors import OptionError
from jaximpute.registry import check_choice
from jaximpute.training.hyperparameter_checks import validate_hyperparameter
from jaximpute.training.optimizers import Optimizer, UnsavedOptimizer
from jaximpute.training.recipe import Recipe
from jaximpute.training.task import PyTree

_RESERVED_FIELDS = {
    # Determined by the data.
    "label_outputs",
    "grid",
    # Determined by the hyperparameters `steps` and `optimizer`.
    "anneal_steps",
    "kind",
    # Added to every module by Flax.
    "parent",
    "name",
}
# These fields of a recipe are dataclasses, whose own fields are hyperparameters too.
_NESTED_FIELDS = ("optimizer", "gaps")
_WEIGHT_SUFFIX = "_weight"


@dataclasses.dataclass(frozen=True)
class Design[ModelT: nn.Module, RecipeT: Recipe]:
    """A model and its recipe, which hyperparameters can modify.

    Attributes:
      model: The Flax module.
      recipe: Its training settings.
      stages: A function from a model and a recipe to the `RecipeTask` of each training stage, each
        paired with data of the shapes that it takes.
    """

    model: ModelT
    recipe: RecipeT
    stages: Callable[[ModelT, RecipeT], list[tuple[Any, PyTree]]]

    def list_hyperparameters(self) -> list[str]:
        """Return the names that `apply_hyperparameters` accepts."""
        return _list_valid_names(self._list_field_names(), self._list_term_names())

    def apply_hyperparameters(self, hyperparameters: Mapping[str, Any]) -> Design[ModelT, RecipeT]:
        """Return this design with `hyperparameters` applied.

        The new model is traced, so that an invalid combination of values fails before training.

        Args:
          hyperparameters: Values by the names in `list_hyperparameters`.

        Returns:
          The modified design.

        Raises:
          OptionError: If a name is unknown or would have no effect, or a value is invalid.
        """
        if not hyperparameters:
            return self
        field_names = self._list_field_names()
        field_values = {
            name: value
            for name, value in hyperparameters.items()
            if name in field_names and name != "loss_weights"
        }
        design = self._replace_fields(field_values)
        try:
            term_names = design._list_term_names()
        except Exception as error:  # Flax, JAX and each model have their own exception types.
            assignments = ", ".join(f"{name}={value!r}" for name, value in field_values.items())
            raise OptionError(
                f"{type(self.model).__name__} cannot be built with {assignments}: {error}"
            ) from error

        # A hyperparameter may disable a loss term, whose default weight must then be dropped.
        weights = {term: weight for term, weight in self.recipe.loss_weights if term in term_names}
        weights |= _parse_loss_weights(hyperparameters, field_names, term_names)
        recipe = dataclasses.replace(design.recipe, loss_weights=tuple(weights.items()))
        return dataclasses.replace(design, recipe=recipe)

    def check_param_shapes(self, params: PyTree) -> None:
        """Raise `OptionError` unless `params` has the shapes of the model's parameters."""
        task, data = self.stages(self.model, self.recipe)[0]
        expected_params = jax.eval_shape(task.init_params, jax.random.key(0), data)
        if jax.tree.map(np.shape, expected_params) != jax.tree.map(np.shape, params):
            raise OptionError(
                "warm_start cannot use the fitted weights: these hyperparameters change their "
                "shapes. Keep the network's sizes, or set warm_start=False."
            )

    def _list_field_names(self) -> list[str]:
        """Return the hyperparameters that are dataclass fields."""
        configs = [self.model, self.recipe, Optimizer]
        if hasattr(self.recipe, "gaps"):
            configs.append(self.recipe.gaps)
        field_names = []
        for config in configs:
            field_names.extend(_list_settable_fields(config))
        return field_names

    def _list_term_names(self) -> list[str]:
        """Return the distinct names of the loss terms of all stages."""
        term_names = []
        for task, data in self.stages(self.model, self.recipe):
            term_names.extend(task.list_term_names(data))
        return list(dict.fromkeys(term_names))

    def _replace_fields(self, values: Mapping[str, Any]) -> Design[ModelT, RecipeT]:
        """Set each of `values` in the dataclasses that have a field of that name."""
        recipe_values = {name: values[name] for name in values if name not in _NESTED_FIELDS}
        recipe = _replace_matching_fields(self.recipe, recipe_values)
        nested_configs = {"optimizer": _configure_optimizer(recipe.optimizer, values)}
        if hasattr(recipe, "gaps"):
            gaps = values.get("gaps", recipe.gaps)
            gaps = validate_hyperparameter("gaps", gaps, type(recipe.gaps))
            nested_configs["gaps"] = _replace_matching_fields(gaps, values)
        model = _replace_matching_fields(self.model, values)
        return Design(model, dataclasses.replace(recipe, **nested_configs), self.stages)


def _list_valid_names(field_names: list[str], term_names: list[str]) -> list[str]:
    weight_names = [term + _WEIGHT_SUFFIX for term in term_names]
    return list(dict.fromkeys(field_names + weight_names))


def _list_settable_fields(config: Any) -> list[str]:
    fields = dataclasses.fields(config)
    return [field.name for field in fields if field.name not in _RESERVED_FIELDS]


def _replace_matching_fields(config: Any, values: Mapping[str, Any]) -> Any:
    """Return the dataclass `config` with those of `values` that name its fields, validated."""
    changes = {}
    for name in _list_settable_fields(config):
        if name in values:
            annotation = _resolve_annotation(type(config), name)
            changes[name] = validate_hyperparameter(name, values[name], annotation)
    if not changes:
        return config
    return dataclasses.replace(config, **changes)


def _resolve_annotation(config_type: type, name: str) -> Any:
    """Return the resolved annotation of the field `name`.

    `typing.get_type_hints` fails on the annotations that Flax adds to a module, so it is given a
    class that has only this field.
    """
    owner = next(cls for cls in config_type.__mro__ if name in getattr(cls, "__annotations__", {}))
    namespace = {
        "__annotations__": {name: owner.__annotations__[name]},
        "__module__": owner.__module__,
    }
    return typing.get_type_hints(type("SingleField", (), namespace))[name]


def _configure_optimizer(
    default: Optimizer | optax.GradientTransformation, values: Mapping[str, Any]
) -> Optimizer | optax.GradientTransformation:
    """Return the optimiser that results from applying the hyperparameters `values` to `default`."""
    optimizer = values.get("optimizer", default)
    if isinstance(optimizer, UnsavedOptimizer):
        raise OptionError(
            "This model was trained by an optax transformation, which is code and so was not "
            "saved. To train it again, set 'optimizer' in hyperparameters."
        )
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer_fields = [*_list_settable_fields(Optimizer), "anneal"]
        ignored_names = [name for name in optimizer_fields if name in values]
        if ignored_names:
            raise OptionError(
                f"{', '.join(ignored_names)} would have no effect: optimizer is an optax "
                "transformation, which is used unchanged."
            )
        return optimizer
    if not isinstance(optimizer, Optimizer):
        base_optimizer = default if isinstance(default, Optimizer) else Optimizer()
        optimizer = dataclasses.replace(base_optimizer, kind=optimizer)
    return _replace_matching_fields(optimizer, values)


def _parse_loss_weights(
    hyperparameters: Mapping[str, Any], field_names: list[str], term_names: list[str]
) -> dict[str, float]:
    """Return the weights from the hyperparameters ``loss_weights`` and ``<term>_weight``.

    Raises:
      OptionError: If a name is neither a field nor a term's weight, or a weight is invalid.
    """
    loss_weights = hyperparameters.get("loss_weights", {})
    try:
        weights = dict(loss_weights)
    except (TypeError, ValueError):
        raise OptionError(
            f"loss_weights must be a dict of weights by loss term, not {loss_weights!r}."
        ) from None
    for name, value in hyperparameters.items():
        if name not in field_names:
            check_choice("hyperparameter", name, _list_valid_names(field_names, term_names))
            weights[name.removesuffix(_WEIGHT_SUFFIX)] = value
    for term, weight in weights.items():
        check_choice("loss term", term, term_names)
        weights[term] = validate_hyperparameter(term + _WEIGHT_SUFFIX, weight, float)
    return weights
