"""lm-evaluation-harness tasks as plain token requests, for the streaming pass to answer.

The harness wants a model that answers at once, and a streamed model answers only after its last
layer. So the harness runs first to collect the requests, and again on each model's answers.
"""

import io
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from reap_hub.errors import DataError, OptionError, ReapHubError
from reap_hub.evaluation.scoring import LoglikelihoodRequest
from reap_hub.evaluation.task_results import HarnessResults, pair_results
from reap_hub.report.results import TaskResult

Answer = tuple[float, bool]
"""The targets' summed log-likelihood, and whether each of them was the most likely token."""

BOOTSTRAP_DRAWS = 1000
"""For the few metrics without a closed-form standard error. The harness's 100,000 take minutes."""


class TaskSuite:
    """Multiple-choice and log-likelihood tasks, scored as `lm_eval --model hf --seed SEED` does."""

    def __init__(
        self,
        names: Sequence[str],
        *,
        limit: int | None,
        folders: Sequence[str | Path],
        tokenizer: Any,
        max_length: int,
        seed: int,
    ) -> None:
        if find_spec("lm_eval") is None:
            raise OptionError(
                "--tasks needs lm-evaluation-harness. "
                "Install the 'tasks' extra, or: pip install lm-eval"
            )
        from reap_hub.evaluation.task_model import DeferredModel

        self._limit, self._seed = limit, seed
        self._model = DeferredModel(tokenizer, max_length)
        with _contained(seed, f"Cannot prepare --tasks {','.join(names)}"):
            self._loaded = _load(list(dict.fromkeys(names)), [Path(f) for f in folders])
            for task in self._loaded["tasks"].values():
                task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
                task.set_fewshot_seed(seed=seed)
            # Scoring placeholder answers also shows a broken metric now, before any compute.
            self._evaluate(bootstrap_draws=0)
        for task in self._loaded["tasks"].values():
            task.build_all_requests = lambda **_: None  # Both models get these very prompts.
        self.requests = [
            LoglikelihoodRequest(np.frombuffer(tokens, np.int32).copy(), num_targets)
            for tokens, num_targets in self._model.answers
        ]

    def results(
        self, original: Sequence[Answer], pruned: Sequence[Answer]
    ) -> tuple[TaskResult, ...]:
        """Each model's answers are in the order of `requests`."""
        return pair_results(self._score(original), self._score(pruned), imported=False)

    def _score(self, answers: Sequence[Answer]) -> HarnessResults:
        plain = [(float(likelihood), bool(greedy)) for likelihood, greedy in answers]
        self._model.answers = dict(zip(self._model.answers, plain, strict=True))
        for task in self._loaded["tasks"].values():
            for instance in task.instances:
                instance.resps, instance.filtered_resps = [], {}
        with _contained(self._seed, "Cannot score --tasks"):
            return self._evaluate(BOOTSTRAP_DRAWS)

    def _evaluate(self, bootstrap_draws: int) -> HarnessResults:
        from lm_eval.evaluator import evaluate

        output = evaluate(
            lm=self._model,
            task_dict=self._loaded,
            limit=self._limit,
            bootstrap_iters=bootstrap_draws,
            log_samples=False,
        )
        return HarnessResults.model_validate(output)


def _load(names: list[str], folders: list[Path]) -> Any:
    from lm_eval.tasks import TaskManager

    for folder in folders:
        if not folder.is_dir():
            raise OptionError(
                f"--task-path {folder} is not a folder. Give one with task YAML files."
            )
    # Indexing the harness's own thousands of tasks takes seconds, which custom tasks can skip.
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=folders)
    for name in names:
        if name not in manager.all_tasks:
            close = get_close_matches(name, manager.all_tasks)
            hint = f" Did you mean {', '.join(close)}?" if close else ""
            raise OptionError(
                f"--tasks: there is no task '{name}'.{hint} 'lm_eval ls tasks' lists them, and "
                "--task-path adds a folder of your own."
            )
        # Where the task's own file says so, refuse before its data is downloaded.
        _refuse_generative(name, (manager.task_index[name].cfg or {}).get("output_type"))
    loaded = manager.load(names)
    for name, task in loaded["tasks"].items():
        _refuse_generative(name, task.OUTPUT_TYPE)
    return loaded


def _refuse_generative(name: str, output_type: str | None) -> None:
    if output_type == "generate_until":
        raise OptionError(
            f"--tasks: {name} needs generated text, which one streaming pass cannot give. Run "
            "lm_eval on both models afterwards, and add its result files with 'reap-hub card'."
        )


@contextmanager
def _contained(seed: int, failure: str) -> Iterator[None]:
    """Keep the harness's global seeds, progress bars and process pool from the rest of the run.

    Task files are programs that read data, so any exception from them is the task's fault.
    """
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with (
            patch.dict(os.environ, DISABLE_MULTIPROC="1"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except ReapHubError:
        raise
    except Exception as error:
        raise DataError(
            f"{failure}: {type(error).__name__}: {error}. Check the task's file and its data, "
            "or leave the task out."
        ) from error
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
