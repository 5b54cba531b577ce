"""Write the table in docs/models.md from the cases of the conformance test."""

import re
from pathlib import Path

from reap_hub.architecture.special_cases import REFUSED
from tests import zoo

PAGE = Path(__file__).parents[2] / "docs/models.md"
SUPPORTED = sorted(zoo.FAMILIES.keys() - REFUSED.keys())
TRAINED = {
    "granitemoe": "Granite 3.1 1B",
    "mixtral": "Granite's weights in this layout, in the benchmarks",
}


def page():
    types = sorted({zoo.FAMILIES[name].model_type for name in SUPPORTED} - TRAINED.keys())
    rows = [
        (f"`{name}`", f"Supported, and run on trained weights: {on}")
        for name, on in TRAINED.items()
    ]
    rows.append(
        (", ".join(f"`{name}`" for name in types), "Supported, and run on random weights only")
    )
    rows += [(f"`{name}`", f"Refused: {reason}") for name, reason in REFUSED.items()]
    table = (
        f"{len(SUPPORTED)} of the {len(zoo.FAMILIES)} MoE checkpoints in the test zoo pass.\n\n"
        "| Model type | Status |\n|---|---|\n" + "".join(f"| {a} | {b} |\n" for a, b in rows)
    )
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end)", f"{table}\n", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
