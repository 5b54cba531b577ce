"""Placeholders in a target, by which each size gets a name of its own."""

import re

from reap_hub.errors import OptionError
from reap_hub.recipe import Recipe

PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
KNOWN = ("ratio", "keep", "name")


def check_target(target: str, recipe: Recipe) -> None:
    names = PLACEHOLDER.findall(target)
    if unknown := [name for name in names if name not in KNOWN]:
        raise OptionError(
            f"The target has the placeholder {{{unknown[0]}}}. Use {{ratio}}, {{keep}} or {{name}}."
        )
    if max(len(recipe.ratio), len(recipe.keeps)) > 1 and not names:
        raise OptionError(
            f"Several sizes need {{ratio}}, {{keep}} or {{name}} in the target, "
            f"as in {target}-{{keep}}."
        )


def fill_target(target: str, *, ratio: float, keep: int, name: str) -> str:
    values = {"ratio": f"{ratio:g}", "keep": str(keep), "name": name}
    return PLACEHOLDER.sub(lambda match: values[match[1]], target)
