"""The tokens under which a report of release 0.1.0 knows a row that is now rendered otherwise.

That release kept the start of each row, and only the parts of it that are named here. --scores
needs them, so that it never evaluates on what such a report calibrated on.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from reap_hub.data.chat import Chat, objects, read_chat
from reap_hub.data.columns import CONVERSATIONS, EXCHANGES, RowReader
from reap_hub.data.encode import Encoder, Tokens
from reap_hub.data.formats import Columns
from reap_hub.data.rewrites import arguments_as_text, as_given, calls_as_text

_COLUMNS = {"tools", "system", "system_prompt", "context", "query", "answers"}
_COLUMNS |= {name for pair in EXCHANGES for name in pair} - {"chosen"}
_KEYS = ("content", "value", "text", "tool_calls", "function_call", "reasoning_content")
_KEYS_AS_GIVEN = ("role", "from", "name", "tool_call_id")


def of_text(text: str, encoder: Encoder) -> Tokens:
    ids = encoder.ids(text[: 16 * (encoder.max_length + 64)])
    has_bos = len(ids) and ids[0] == encoder.tokenizer.bos_token_id
    return encoder.row(ids[: encoder.max_length if has_bos else encoder.window_length])


def of_conversation(row: Columns, encoder: Encoder) -> Iterator[Tokens]:
    """Each form that it may have had."""
    row = {str(name).strip().lower(): value for name, value in row.items()}
    chat = _as_read_then(row)
    if not isinstance(chat, Chat):  # It was read by its only column of plain text.
        yield from (of_text(cell, encoder) for cell in row.values() if isinstance(cell, str))
        return
    yield of_text(chat.plain(), encoder)
    for rewrite in (as_given, arguments_as_text, calls_as_text) if encoder.template else ():
        assert encoder.template
        with suppress(Exception):  # A form that the template refuses was not used.
            text = encoder.template.apply(rewrite(chat))[: 16 * (encoder.max_length + 64)]
            yield np.ascontiguousarray(encoder.ids(text)[: encoder.max_length])


def _as_read_then(row: Columns) -> object:
    with suppress(ValueError):
        for name in filter(row.get, CONVERSATIONS):
            turns = [_turn(turn) for turn in objects(row[name], name)]
            return read_chat(turns, row.get("tools"), row.get("system") or row.get("system_prompt"))
        known = {name: value for name, value in row.items() if name in _COLUMNS}
        return RowReader([known], None).read(known)
    return None


def _turn(turn: dict[str, Any]) -> dict[str, Any]:
    turn = {k.lower(): v for k, v in turn.items() if k.lower() in _KEYS + _KEYS_AS_GIVEN}
    if isinstance(blocks := turn.get("content"), list):
        turn["content"] = [
            block.get("text") if isinstance(block, dict) else block for block in blocks
        ]
    return turn
