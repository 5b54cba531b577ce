"""A model's chat template, and what short trial conversations show about its format."""

import os
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reap_hub.data.chat import REASONING_KEYS, Chat, Message
from reap_hub.errors import OptionError, one_line
from reap_hub.paths import printable, user_path

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TAG = re.compile(r"<[^<>\s]{1,40}>")
EMPTY_THOUGHT = re.compile(r"\s*(?:<think>\s*)?</think>\s*")

# Some chat templates print today's date, which would change the tokens from day to day.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TEMPLATE_DATE = date(2025, 1, 1)
# transformers drops a null content before the template, which may test for it, sees the message.
_RESTORE_NULLS = (
    "{% set given = namespace(messages=[]) %}{% for each in messages %}"
    "{% set given.messages = given.messages + [dict({'content': none}, **each)] %}"
    "{% endfor %}{% set messages = given.messages %}"
)
_THINK_TAGS = re.compile(r"\s*(?:</?think>\s*)+$")
_QUESTION, _THOUGHT, _ANSWER = "QuestionText", "ThoughtText", "AnswerText"
_USER: Message = {"role": "user", "content": _QUESTION}
_REPLY: Message = {"role": "assistant", "content": _ANSWER}


@dataclass(frozen=True)
class ReplyFormat:
    header: str = ""
    """What the model is given before it writes."""
    stops: tuple[str, ...] = ()
    """What it writes to end its turn."""
    before_reasoning: str = ""
    after_reasoning: str = ""
    keeps_think_tags: bool = False
    """Whether reasoning is best left within the content, where a dataset has it there."""


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", source: str | None = None) -> None:
        """`source` takes the place of the tokenizer's own template."""
        self._tokenizer, self._source = tokenizer, source

    @classmethod
    def from_file(cls, tokenizer: "PreTrainedTokenizerBase", path: Path) -> "ChatTemplate":
        name = printable(path.name or str(path))
        try:
            template = cls(tokenizer, user_path(path).read_text(encoding="utf-8-sig"))
            trial = template.apply(Chat([_USER, _REPLY], []))
        except Exception as error:  # The template is a program, and can raise anything.
            reason = getattr(error, "strerror", None) or one_line(error)
            raise OptionError(
                f"Cannot use --chat-template {name}: {reason}. Give a Jinja file in UTF-8."
            ) from None
        if _QUESTION not in trial or _ANSWER not in trial:
            raise OptionError(
                f"--chat-template {name} does not print a user's and an assistant's message. "
                "Give a Jinja template over `messages`, such as a model's chat_template.jinja."
            )
        return template

    def apply(self, chat: Chat, **options: Any) -> str:
        tools = list[Any](chat.tools) or None
        source = _TODAY.sub(
            lambda match: repr(_TEMPLATE_DATE.strftime(match["format"])), self.source(chat)
        )
        if any(message["content"] is None for message in chat.messages):
            source = _RESTORE_NULLS + source
        return str(
            self._tokenizer.apply_chat_template(
                chat.messages, tools=tools, chat_template=source, tokenize=False, **options
            )
        )

    def source(self, chat: Chat) -> str:
        if self._source is not None:
            return self._source
        return str(self._tokenizer.get_chat_template(tools=list[Any](chat.tools) or None))

    def reply_format(self) -> ReplyFormat:
        asked = self._after(_QUESTION, [_USER])
        prompt = self._after(
            _QUESTION, [_USER], add_generation_prompt=True, enable_thinking=True, thinking=True
        )
        # As an earlier turn, since many templates add to the last one.
        earlier = self._after(_QUESTION, [_USER, _REPLY, _USER])
        opening, _, closing = earlier.partition(_ANSWER)
        both = [opening, prompt] if len(prompt) > len(asked) else [opening]
        shared = os.path.commonprefix(both)  # noqa: RUF071  These are no paths.
        shared = _THINK_TAGS.sub("", re.sub(r"<[^>]*$", "", shared))
        last = self._after(_ANSWER, [_USER, _REPLY])
        stops = [tag[0] for text in (last, closing) if (tag := TAG.match(text.lstrip()))]
        stops += filter(None, [self._tokenizer.eos_token])

        thinking = _REPLY | dict.fromkeys(REASONING_KEYS, _THOUGHT)
        before, native, rest = self._after(_QUESTION, [_USER, thinking]).partition(_THOUGHT)
        if native:
            # gpt-oss opens another channel, as it does in a turn without reasoning.
            after = rest.partition(_ANSWER)[0].removesuffix(opening[len(shared) :].strip())
            before = before.removeprefix(shared)
        else:
            before = prompt.removeprefix(shared) if "<think>" in prompt else "<think>\n"
            after = "\n</think>\n\n" if before.endswith("\n") else "</think>"
        inline = _REPLY | {"content": f"<think>{_THOUGHT}</think>{_ANSWER}"}
        keeps = not native and _THOUGHT in self._after(_QUESTION, [_USER, inline, _USER])
        header = shared.removeprefix(asked)
        return ReplyFormat(header, tuple(dict.fromkeys(stops)), before, after, keeps)

    def _after(self, text: str, messages: list[Message], **options: Any) -> str:
        try:
            return self.apply(Chat(messages, []), **options).partition(text)[2]
        except Exception:  # It refuses this trial, which then shows nothing.
            return ""
