"""Whether a model still answers short questions, found without generating.

Greedy decoding writes an answer exactly if each of its tokens is the top prediction after those
before it. That is known from one forward pass over the question and the answer.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from reap_hub.data.chat import Chat
from reap_hub.data.encode import Encoder
from reap_hub.errors import DataError, one_line
from reap_hub.evaluation.scoring import SUMS, LoglikelihoodRequest, first_miss
from reap_hub.paths import printable, user_path
from reap_hub.record import Record
from reap_hub.report.results import Answers, ChangedAnswer, KindScore

BUILT_IN = Path(__file__).with_name("questions") / "short.jsonl"
MAX_TOKENS = 10_000
"""Of the built-in questions. Under a long template, an even share of them is left out."""
NUM_SHOWN = 5
SHORT_SYSTEM_PROMPT = "You are a helpful assistant."


class Question(Record):
    prompt: str = Field(min_length=1)
    start: str = ""
    """The reply so far, after which only the answer can follow."""
    answer: str
    """Empty if the turn should end after `start`."""
    kind: str = "your questions"


@dataclass(frozen=True)
class _Asked:
    question: Question
    request: LoglikelihoodRequest
    is_built_in: bool


class AnswerCheck:
    def __init__(self, encoder: Encoder, own_file: Path | None) -> None:
        """`encoder.max_length` is the model's context."""
        self._encoder = encoder
        asked = [_Asked(q, self._request(q), True) for q in read_questions(BUILT_IN)]
        asked = [each for each in asked if len(each.request.tokens) <= encoder.max_length]
        while (total := sum(len(each.request.tokens) for each in asked)) > MAX_TOKENS:
            count = len(asked) * MAX_TOKENS // total
            asked = [asked[index * len(asked) // count] for index in range(count)]
        for question in read_questions(own_file) if own_file else ():
            asked.append(_Asked(question, request := self._request(question), False))
            if len(request.tokens) > encoder.max_length:
                raise DataError(
                    f"The question '{question.prompt[:40]}' has {len(request.tokens):,} tokens, "
                    f"and the model takes {encoder.max_length:,}. Shorten it."
                )
        self._asked = asked
        self.requests = [each.request for each in asked]
        self.own_requests = [each.request for each in asked if not each.is_built_in]

    def result(self, sums: NDArray[np.float64]) -> Answers:
        """`sums` is [request, SUMS]."""
        answered = sums[:, SUMS.index("original_misses")] == 0
        kept = answered & (sums[:, SUMS.index("pruned_misses")] == 0)
        kinds = np.array([each.question.kind for each in self._asked], dtype=object)
        scores = tuple(
            KindScore(
                kind=kind, asked=own.sum(), answered=answered[own].sum(), kept=kept[own].sum()
            )
            for kind in dict.fromkeys(kinds)
            for own in [kinds == kind]
        )
        # The user's own questions may be private, and so are only counted.
        lost = [i for i in np.flatnonzero(answered & ~kept).tolist() if self._asked[i].is_built_in]
        count = min(NUM_SHOWN, len(lost))
        shown = [lost[index * len(lost) // count] for index in range(count)]
        return Answers(kinds=scores, changed=tuple(self._changed(i, sums[i]) for i in shown))

    def _changed(self, index: int, sums: NDArray[np.float64]) -> ChangedAnswer:
        question, tokens = self._asked[index].question, self._asked[index].request.tokens
        position, choice = first_miss(sums)
        decode = partial(self._encoder.tokenizer.decode, clean_up_tokenization_spaces=False)
        start = len(tokens) - self._asked[index].request.num_targets
        # A token may reach back into the start of the reply, so both are cut from the same place.
        before = len(os.path.commonprefix([str(decode(tokens[:n])) for n in (start, None)]))  # noqa: RUF071
        expected, got = (str(decode(t))[before:] for t in (tokens, [*tokens[:position], choice]))
        reply = question.start + question.answer
        begun = reply.removesuffix(expected) if question.answer else reply
        return ChangedAnswer(prompt=question.prompt, original=reply, pruned=begun + got)

    def _request(self, question: Question) -> LoglikelihoodRequest:
        prompt, ending = self._frame(question)
        given = self._ids(prompt + question.start)
        whole = self._ids(prompt + question.start + (question.answer or ending))
        shared = len(os.path.commonprefix([given, whole]))  # noqa: RUF071  These are no paths.
        if not question.answer:  # Up to the token that ends the turn.
            added = self._encoder.tokenizer.get_added_vocab().values()
            stops = (n for n in range(shared, len(whole)) if whole[n] in added)
            whole = whole[: next(stops, shared) + 1]
        return LoglikelihoodRequest(np.array(whole, np.int32), max(len(whole) - shared, 1))

    def _frame(self, question: Question) -> tuple[str, str]:
        """What stands before and after the reply.

        A template renders a finished turn with its reasoning closed or left out, so a reasoning
        model has no thought to begin. A system prompt of ours replaces a longer default.
        """
        turns = [("user", question.prompt), ("assistant", mark := "ReplyText")]
        frames = []
        for first in ([], [("system", SHORT_SYSTEM_PROMPT)]) if self._encoder.template else ():
            messages = [{"role": role, "content": text} for role, text in (*first, *turns)]
            try:
                assert self._encoder.template
                before, found, after = self._encoder.template.apply(Chat(messages, [])).rpartition(
                    mark
                )
            except Exception:  # The template is a program, and may refuse a system prompt.
                continue
            frames += [(before, after or self._encoder.tokenizer.eos_token or "\n")] * bool(found)
        bos = self._encoder.tokenizer.decode(
            self._encoder.special_tokens[0], clean_up_tokenization_spaces=False
        )
        plain = (f"{bos}Question: {question.prompt}\nAnswer: ", "\n")
        return min(frames, key=lambda frame: len(frame[0]), default=plain)

    def _ids(self, text: str) -> list[int]:
        return list(self._encoder.ids(text).tolist())


def read_questions(path: Path) -> Sequence[Question]:
    name, questions = printable(path.name), []
    try:
        lines = user_path(path).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read --questions {name}: {one_line(error)}") from None
    for number, line in enumerate(lines, 1):
        try:
            questions += [Question.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            problem = error.errors()[0]
            raise DataError(
                f"{name}, line {number}: {' '.join(map(str, problem['loc']))} {problem['msg']}. "
                'Each line is like {"prompt": "2 + 2?", "start": "2 + 2 =", "answer": " 4"}.'
            ) from None
    if not questions:
        raise DataError(f"--questions {name} holds no question. Give one on each line.")
    return questions
