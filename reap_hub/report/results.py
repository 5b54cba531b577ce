"""How the pruned model compares with the original."""

import math

from pydantic import Field

from reap_hub.record import Record

_ACCURACIES = ("acc", "exact_match", "pass@", "pass_at", "prompt_level_", "inst_level_")


class Quality(Record):
    """Both models on the same held-out rows, weighted by predicted tokens."""

    name: str
    """The evaluation source, or `overall`."""
    rows: int
    tokens: int
    """Predicted tokens."""
    original_perplexity: float
    pruned_perplexity: float
    increase_interval: tuple[float, float] | None
    """95% interval of `increase`, from a paired bootstrap over rows. None for a single row."""
    kl_divergence: float
    """Mean KL(original || pruned), in nats per token."""
    top1_agreement: float

    @property
    def increase(self) -> float:
        """The rise in perplexity, in percent."""
        return 100 * (self.pruned_perplexity / self.original_perplexity - 1)


class KindScore(Record):
    kind: str
    asked: int
    answered: int
    """By the original."""
    kept: int
    """Of those, by the pruned model."""


class ChangedAnswer(Record):
    prompt: str
    original: str
    pruned: str
    """Up to the first token that differs."""


class Answers(Record):
    """Short questions, as greedy decoding would answer them."""

    kinds: tuple[KindScore, ...]
    changed: tuple[ChangedAnswer, ...]
    """A few, spread evenly over the built-in questions that were lost."""

    @property
    def answered(self) -> int:
        return sum(kind.answered for kind in self.kinds)

    @property
    def kept(self) -> int:
        return sum(kind.kept for kind in self.kinds)


class Evaluation(Record):
    overall: Quality
    sources: tuple[Quality, ...]
    answers: Answers | None = None
    vocabulary: int | None = None
    """The perplexity of guessing."""
    conversations: int = 0
    """Rows in which only the assistant's tokens count."""

    @property
    def worst(self) -> Quality:
        """The source whose perplexity rose most. The overall rise is never larger."""
        return max(self.sources, key=lambda source: (math.isnan(source.increase), source.increase))

    def renamed(self, names: list[str]) -> "Evaluation":
        pairs = zip(self.sources, names, strict=True)
        sources = tuple(source.model_copy(update={"name": name}) for source, name in pairs)
        return self.model_copy(update={"sources": sources})


class TaskResult(Record):
    """One metric of one lm-evaluation-harness task."""

    task: str
    metric: str
    rows: int | None
    original: float
    pruned: float
    original_stderr: float | None
    pruned_stderr: float | None
    shots: int = 0
    """Solved examples in each prompt."""
    imported: bool = False
    """Whether the figures come from result files, and not from this run."""
    is_share: bool | None = None
    """As the user stated, for a result that is not the harness's."""

    @property
    def is_accuracy(self) -> bool:
        """Whether the metric is a share of right answers."""
        if self.is_share is not None:
            return self.is_share
        return self.metric.startswith(_ACCURACIES) and max(self.original, self.pruned) <= 1

    @property
    def recovery(self) -> float | None:
        """Pruned over original. Only of accuracies: a higher perplexity would read as a gain."""
        return self.pruned / self.original if self.is_accuracy and self.original else None


class Generated(Record):
    """What one model wrote for one prompt, by greedy decoding."""

    text: str
    stopped: bool
    """Whether it ended by itself, within the token limit."""
    looped: bool
    """Whether it ends in a phrase that repeats."""


class GenerationRun(Record):
    """One model, loaded whole in a fresh process."""

    load_seconds: float
    peak_memory_bytes: int
    """On the accelerator if one was used, and otherwise of the process."""
    tokens_per_second: float
    """The median over all timed generations, one prompt at a time."""
    outputs: tuple[Generated, ...]
    """In the order of the benchmark's prompts."""

    @property
    def num_looped(self) -> int:
        return sum(output.looped for output in self.outputs)

    @property
    def num_unstopped(self) -> int:
        return sum(not output.stopped for output in self.outputs)


class GenerationBenchmark(Record):
    """Both models loaded whole and generating."""

    hardware: str
    prompts: tuple[str, ...]
    max_new_tokens: int
    """The limit within which a generation counts as stopped."""
    timed_tokens: int
    """New tokens in each timed generation."""
    timed_runs: int
    original: GenerationRun | None
    pruned: GenerationRun | None
    not_measured: dict[str, str] = Field(default_factory=dict)
    """Why `original` or `pruned` is None, under that name."""
