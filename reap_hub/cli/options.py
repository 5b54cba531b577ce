"""The recipe's fields as command-line options."""

from collections.abc import Callable
from typing import Any, get_origin

import click

from reap_hub.errors import OptionError
from reap_hub.recipe import Recipe, flag, option_extra


def with_recipe(function: Callable[..., None]) -> Callable[..., None]:
    for name, field in reversed(Recipe.model_fields.items()):
        if name == "source":
            continue
        text = str(field.description)
        if field.annotation is bool:
            settings: dict[str, Any] = {"is_flag": True}
        else:
            many = get_origin(field.annotation) is tuple
            settings = {"metavar": option_extra(name)["metavar"], "multiple": many}
            text += f" [default: {field.default}]" if field.default else ""
        function = click.option(flag(name), name, default=None, help=text, **settings)(function)
    text = "A YAML recipe with any of these options, and SOURCE. Flags override it."
    return click.option("--config", metavar="FILE", help=text)(function)


def read_recipe(config: str | None, flags: dict[str, Any]) -> Recipe:
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    return (Recipe.load(config) if config is not None else Recipe()).replace(**given)


def split_places(places: tuple[str, ...], recipe: Recipe, names: list[str]) -> list[str]:
    """The positional arguments. The first, SOURCE, may come from the recipe."""
    if len(places) == len(names) - 1 and recipe.source:
        places = (recipe.source, *places)
    if len(places) != len(names):
        got = " ".join(places) or "nothing"
        raise OptionError(f"Expected {' and '.join(names)}, but got {got}. See --help.")
    for name, place in zip(names, places, strict=True):
        if not place.strip():
            raise OptionError(f"{name} is empty, perhaps from an unset variable. Give a value.")
    return list(places)
