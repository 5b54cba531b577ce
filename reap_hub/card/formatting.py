"""Numbers as a reader wants them."""

import math

NOT_MEASURED = "not measured"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    """Three significant digits, in the largest power of 1000 that leaves at least 1."""
    rounded = float(f"{value:.3g}")
    power = min((len(str(int(rounded))) - 1) // 3, len(units) - 1)
    scaled = rounded / 1000**power
    decimals = max(0, 3 - len(str(int(scaled)))) if power else 0
    return f"{scaled:.{decimals}f}{units[power]}"


def parameters(number: int) -> str:
    return _scaled(number, ("", "K", "M", "B", "T"))


def size(num_bytes: int) -> str:
    return _scaled(num_bytes, (" B", " kB", " MB", " GB", " TB"))


def count(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}" if noun else f"{number:,}"


def perplexity(value: float) -> str:
    return f"{value:,.2f}" if value < 1e6 else f"{value:.2e}"


def share(fraction: float) -> str:
    return f"{fraction:.1%}"


def percent(value: float) -> str:
    """A signed change, given in percent."""
    if not math.isfinite(value):
        return "not finite"
    if round(value, 1) == 0:
        return "0.0%"
    return f"{value:+,.1f}%" if value < 1e6 else f"{value:+.1e}%"


def change(original: float, pruned: float) -> str:
    return percent(100 * (pruned / original - 1)) if original else ""


def interval(bounds: tuple[float, float] | None) -> str:
    return f"{percent(bounds[0])} to {percent(bounds[1])}" if bounds else ""


def listing(items: list[str], last: str = "and") -> str:
    """`a, b and c`."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
