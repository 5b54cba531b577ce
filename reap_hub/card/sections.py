"""A card's generated sections are marked, so that rendering it again spares all else."""

import hashlib
import logging
import re

from reap_hub.card.metadata import split_front_matter, with_results_of
from reap_hub.errors import TargetError

_START = re.compile(r"(?m)^<!-- section (\w+) -->\n?")
"""As the built-in template has it before each block."""
_SECTION = re.compile(r"(?s)<!-- reap-hub begin (\w+) (\w+) -->\n(.*?)<!-- reap-hub end \1 -->")

logger = logging.getLogger("reap_hub")


def unmarked(body: str) -> str:
    return _START.sub("", body)


def marked(body: str) -> str:
    """Each mark holds its section's hash. A template that is all the user's is one section."""
    first, *rest = _START.split(body)
    pairs = [("card", first)] * bool(first.strip()) + list(zip(rest[::2], rest[1::2], strict=True))
    texts = ((name, text.strip() + "\n\n" * bool(text.strip())) for name, text in pairs)
    return "\n".join(
        f"<!-- reap-hub begin {name} {_digest(text)} -->\n{text}<!-- reap-hub end {name} -->"
        for name, text in texts
    )


def merged(edited: str, fresh: str, model: str) -> str:
    """`edited` with the sections and the results of `fresh`. Raises if an edit would be lost."""
    edited = edited.removeprefix("\ufeff").replace("\r\n", "\n")
    new = {match[1]: match for match in _SECTION.finditer(fresh)}
    names = {match[1] for match in _SECTION.finditer(edited)}
    if not names or not names <= new.keys():
        raise _edited_by_hand(model, "and has no marks that fit this template")
    if missing := [name for name in new if name not in names and new[name][3]]:
        logger.warning("These sections were taken out, and stay out: %s.", ", ".join(missing))

    def replace(old: re.Match[str]) -> str:
        if new[old[1]][2] == old[2]:
            return old[0]
        if _digest(old[3]) != old[2]:
            raise _edited_by_hand(model, f"within its section '{old[1]}', which has to change")
        return new[old[1]][0]

    front_matter, body = split_front_matter(edited)
    front_matter = with_results_of(split_front_matter(fresh)[0], front_matter, model)
    return front_matter + _SECTION.sub(replace, body)


def _edited_by_hand(model: str, where: str) -> TargetError:
    return TargetError(
        f"The card of {model} was edited by hand, {where}. Move the edit outside the "
        "'reap-hub begin' and 'end' marks, or pass --overwrite to replace the whole card."
    )


def _digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="surrogateescape")).hexdigest()[:8]
