"""What a row says: its columns as plain text or as a conversation."""

import re
from collections.abc import Sequence
from typing import Any

from reap_hub.data.chat import Chat, read_chat
from reap_hub.data.formats import Columns
from reap_hub.errors import OptionError

Example = str | Chat

CONVERSATIONS = ("messages", "conversations", "conversation")
EXCHANGES = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("question", "response"),
    ("problem", "solution"),
    ("inputs", "targets"),
    ("input", "output"),
)
_FUNCTION_CALLING = {"query", "tools", "answers"}
_LONGEST_NAME = 40
_NUMBER = re.compile(r"[-+\d.,:/eE\s]*")


class RowTemplate:
    """The user's Jinja snippet. It sees each column by name, and all of them as `row`."""

    def __init__(self, snippet: str) -> None:
        from jinja2 import StrictUndefined, TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            undefined=StrictUndefined, finalize=lambda value: "" if value is None else value
        )
        try:
            self._template = environment.from_string(snippet)
        except TemplateError as error:
            raise OptionError(f"--row-template {snippet!r} is not valid Jinja: {error}") from None

    def render(self, row: Columns) -> str:
        try:
            return self._template.render({"row": row} | _lowered(row) | row)
        except Exception as error:  # The snippet is a program, and can raise anything.
            raise ValueError(f"--row-template fails: {error}") from None


class RowReader:
    """How to read the rows of one source, judged from its first rows."""

    def __init__(self, head: Sequence[Columns], template: RowTemplate | None) -> None:
        self._blank: Columns = {name: None for row in head for name in row}
        self._template = None
        self.template_problem = None
        """Why the template does not apply to this source."""
        filled = [row for row in head if any(map(_filled, row.values()))]
        if template and filled:
            try:
                template.render(
                    self._blank | max(filled, key=lambda r: sum(map(_filled, r.values())))
                )
                self._template = template
            except ValueError as error:
                self.template_problem = f"{error} (the columns are {_listed(self._blank)})"
        self._text_column = "text"
        if filled and not self._template and not _recognised(_lowered(self._blank)):
            self._text_column = _only_text_column(filled, self.template_problem)
        self._known = {name for row in head if self._fits(row) for name in row}

    def _fits(self, row: Columns) -> bool:
        lowered = _lowered(row)
        return self._text_column in lowered or _recognised(lowered)

    def read(self, row: Columns) -> Example | None:
        """None for a row without text. Raises ValueError for one that cannot be understood."""
        if not any(map(_filled, row.values())):
            return None
        if self._template:
            text = self._template.render(self._blank | row)
            return text if text.strip() else None
        example = _example(_lowered(self._blank | row), self._text_column)
        # A file that changes its columns halfway must not pass for one with many empty rows.
        if example is None and not self._fits(row):
            new = [value for name, value in row.items() if name not in self._known]
            if any(map(_is_text, new)):
                raise ValueError(_unclear(row))
        return example


def _only_text_column(head: list[Columns], template_problem: str | None) -> str:
    """The column to read where none has a usual name."""
    cells = [[cell for cell in row.values() if isinstance(cell, str)] for row in head]
    # A header occurs once, unlike a label that happens to read "text".
    if sum(_recognised(_lowered(dict.fromkeys(row))) for row in cells) == 1:
        raise ValueError("the header is not on the first line. Remove the lines above it")
    texts = {name for row in head for name, value in row.items() if _is_text(value)}
    if len(texts) != 1:
        raise ValueError(template_problem or _unclear({n: None for row in head for n in row}))
    name = texts.pop()
    if len(name) > _LONGEST_NAME:
        raise ValueError(
            f"the column name {name[:_LONGEST_NAME]!r}... looks like a row. "
            "Put a header such as 'text' on the first line"
        )
    return name.strip().lower()


def _example(row: Columns, text_column: str) -> Example | None:
    tools, system = row.get("tools"), row.get("system") or row.get("system_prompt")
    for name in CONVERSATIONS:
        if _filled(row.get(name)):
            return read_chat(row[name], tools, system)
    if _filled(row.get(text_column)):
        return _text(row, text_column)
    if row.keys() >= _FUNCTION_CALLING:
        answer = {"role": "assistant", "tool_calls": row["answers"]}
        return read_chat([{"role": "user", "content": _text(row, "query")}, answer], tools, system)
    pairs = [pair for pair in EXCHANGES if row.keys() >= set(pair)]
    pairs = [pair for pair in pairs if any(_filled(row[name]) for name in pair)]
    complete = [pair for pair in pairs if all(_filled(row[name]) for name in pair)]
    if not pairs:
        return None
    question, answer_column = (complete or pairs)[0]
    if any(question not in pair and answer_column not in pair for pair in complete):
        raise ValueError(_unclear(row))
    asked = dict.fromkeys([question, "input", "context"])
    prompt = "\n\n".join(_text(row, name) for name in asked if _filled(row.get(name)))
    turns = [("user", prompt), ("assistant", _text(row, answer_column))]
    return read_chat([{"role": role, "content": text} for role, text in turns], tools, system)


def _recognised(row: Columns) -> bool:
    layouts = [("text",), *((name,) for name in CONVERSATIONS), *EXCHANGES, _FUNCTION_CALLING]
    return any(row.keys() >= set(layout) for layout in layouts)


def _lowered(row: Columns) -> Columns:
    """Where two names differ only in case, the column that has a value wins."""
    items = sorted(row.items(), key=lambda item: item[1] is not None)
    return {name.strip().lower(): value for name, value in items}


def _filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def _is_text(value: Any) -> bool:
    """In a CSV file, numbers and dates are strings too."""
    return isinstance(value, str) and not _NUMBER.fullmatch(value)


def _text(row: Columns, name: str) -> str:
    value = row[name]
    if isinstance(value, list | dict | bytes):
        raise ValueError(
            f"the column '{name}' holds a {type(value).__name__}, not text. "
            "Say how to read it with --row-template"
        )
    return "" if value is None else str(value)


def _listed(row: Columns) -> str:
    return ", ".join(repr(name[:_LONGEST_NAME]) for name in list(row)[:30])


def _unclear(row: Columns) -> str:
    return (
        f"cannot tell which of the columns {_listed(row)} to use. "
        "Name them in a snippet such as --row-template '{{ title }}: {{ body }}'"
    )
