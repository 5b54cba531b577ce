"""A card ends in its own hash, by which a later edit shows."""

import hashlib
import re

BUILT_IN, CUSTOM = b"built-in", b"custom"
_STAMP = re.compile(rb"(?s)(.*)\n<!-- reap-hub (built-in|custom) card, sha256 (\w+) -->\s*")


def stamped(card: bytes, template: bytes) -> bytes:
    return card + b"\n<!-- reap-hub %b card, sha256 %b -->\n" % (template, _digest(card))


def stamp_of(card: bytes) -> bytes | None:
    """The kind of template that the card came from. None if it was edited, or is not ours."""
    stamp = _STAMP.fullmatch(card.replace(b"\r\n", b"\n"))
    return stamp[2] if stamp and _digest(stamp[1]) == stamp[3] else None


def is_custom(card: bytes) -> bool:
    """Also of an edited card."""
    return b"<!-- reap-hub %b card, sha256 " % CUSTOM in card


def restamped(card: bytes, like: bytes) -> bytes:
    """With the stamp of the card `like`, so that an edited card stays known as such."""
    pattern = re.compile(rb"<!-- reap-hub \S+ card, sha256 \w+ -->")
    return pattern.sub(pattern.findall(like)[-1], card)


def _digest(card: bytes) -> bytes:
    return hashlib.sha256(card.replace(b"\r\n", b"\n")).hexdigest().encode()
