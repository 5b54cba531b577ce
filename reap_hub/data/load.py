"""From a recipe to tokenised calibration and evaluation rows that share nothing."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from reap_hub.data.columns import RowTemplate
from reap_hub.data.corpus import Corpus, Row, fingerprint
from reap_hub.data.encode import Encoder, Text
from reap_hub.data.pool import Pool, draw_pool
from reap_hub.data.scan import DataSource, local_source
from reap_hub.data.spec import (
    DEFAULT_MIX,
    PRIVATE_LABEL,
    SAMPLE_PATH,
    LocalFile,
    Origin,
    Spec,
    equal_shares,
    parse_specs,
    share_rows,
)
from reap_hub.errors import DataError, OptionError
from reap_hub.recipe import Recipe
from reap_hub.report.data import DataUse

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokens = NDArray[np.int32]

# Rows drawn beyond the need, to stand in for those that repeat an evaluation row.
_SPARE_ROWS = 256


@dataclass(frozen=True)
class Data:
    calibration: Corpus
    evaluation: Corpus | None
    calibration_specs: tuple[str, ...]
    """Specs that draw the same rows again: Hub datasets at their commit, files by base name."""
    eval_specs: tuple[str, ...]
    """Empty if the evaluation rows were held out."""
    withheld_specs: dict[str, str]
    """For each of these specs that no output may hold: what stands in its place."""
    labels: dict[str, str]
    """The same for the sources' names."""


@dataclass(frozen=True)
class _Request:
    spec: Spec
    rows: int


def load_data(
    recipe: Recipe, tokenizer: "PreTrainedTokenizerBase", max_length: int, used: Container[str] = ()
) -> Data:
    """`used` has the fingerprints of rows that an earlier run calibrated on."""
    calibration, evaluation = _requests(recipe)
    pools = _draw_pools(recipe, calibration, evaluation)
    problems = [f"{pool.source.origin.name}: {pool.template_problem}" for pool in pools.values()]
    if all(pool.template_problem for pool in pools.values()):
        raise OptionError(f"{'; '.join(problems)}. Use those columns in the snippet.")
    encoder = Encoder(tokenizer, max_length)
    texts = {origin: encoder.render(pool.examples, origin.name) for origin, pool in pools.items()}

    # Evaluation rows are chosen first, and calibration takes what is left.
    reserved: set[bytes] = set()
    measured = []
    for request in evaluation or _hold_outs(recipe, calibration):
        origin = request.spec.origin
        count = _spared(request.rows, texts[origin], calibration, texts)
        unused = (row for row in map(encoder.encode, texts[origin]) if fingerprint(row) not in used)
        rows = list(islice(_reserve(unused, reserved), count))
        if rows:
            measured.append((pools[origin], rows))
        elif evaluation:
            raise DataError(
                f"{origin.name} has no usable rows for evaluation. A row needs two tokens or more, "
                "and cannot also serve another source. Give other --eval-data, or use --no-eval."
            )
    if not measured and not recipe.no_eval:
        raise DataError(
            "The calibration data has too few different rows to hold any out for evaluation. "
            "Give more rows, or use --eval-data or --no-eval."
        )

    calibrated = []
    for request in calibration:
        origin = request.spec.origin
        encoded = map(encoder.encode, texts[origin])
        free = (row for row in encoded if len(row) and row.tobytes() not in reserved)
        rows = list(islice(free, request.rows))
        if not rows:
            raise DataError(
                f"{origin.name} has no usable rows: cut at {max_length} tokens, each is empty or "
                "repeats an evaluation row. Give more varied rows, or raise --max-length."
            )
        calibrated.append((pools[origin], rows))

    # A label covers its source wherever that is used.
    labels = {pool.source.origin: PRIVATE_LABEL for pool in pools.values() if pool.source.private}
    for spec in (request.spec for request in calibration + evaluation if request.spec.label):
        labels[pools[spec.origin].source.origin] = str(spec.label)
    withheld: dict[str, str] = {}

    def recorded(requests: Sequence[_Request]) -> tuple[str, ...]:
        specs = [Spec(pools[r.spec.origin].source.origin, r.spec.rows) for r in requests]
        hidden = (spec for spec in specs if spec.origin in labels)
        withheld.update({str(s): str(Spec(s.origin, s.rows, labels[s.origin])) for s in hidden})
        return tuple(map(str, specs))

    return Data(
        _corpus(calibrated, labels),
        _corpus(measured, labels) if measured else None,
        recorded(calibration),
        recorded(evaluation),
        withheld,
        {origin.name: label for origin, label in labels.items()},
    )


def estimate_tokens(
    recipe: Recipe, load_tokenizer: Callable[[], "PreTrainedTokenizerBase"], max_length: int
) -> tuple[int, int]:
    """Calibration and evaluation tokens, without the network.

    Exact if all sources are local. Otherwise an upper bound, with each row at full length.
    """
    calibration, evaluation = _requests(recipe)
    if all(isinstance(request.spec.origin, LocalFile) for request in calibration + evaluation):
        data = load_data(recipe, load_tokenizer(), max_length)
        return data.calibration.num_tokens, data.evaluation.num_tokens if data.evaluation else 0
    measured = evaluation or _hold_outs(recipe, calibration)
    first, second = (max_length * sum(r.rows for r in each) for each in (calibration, measured))
    return first, second


def _requests(recipe: Recipe) -> tuple[list[_Request], list[_Request]]:
    def requests(texts: Sequence[str], total: int, option: str) -> list[_Request]:
        specs = parse_specs(texts)
        return list(map(_Request, specs, share_rows(specs, total, option)))

    return (
        requests(recipe.calibration or DEFAULT_MIX, recipe.samples, "--samples"),
        requests(recipe.eval_data, recipe.eval_samples, "--eval-samples"),
    )


def _draw_pools(
    recipe: Recipe, calibration: list[_Request], evaluation: list[_Request]
) -> dict[Origin, Pool]:
    template = RowTemplate(recipe.row_template) if recipe.row_template else None
    measured = sum(request.rows for request in evaluation or _hold_outs(recipe, calibration))
    # One size for all, so that two copies of a source give one pool.
    size = max(request.rows for request in calibration) + 2 * measured + _SPARE_ROWS
    origins = dict.fromkeys(request.spec.origin for request in calibration + evaluation)
    # Every source is found before any is read, so that a misspelt one fails at once.
    sources = {origin: _find(origin) for origin in origins}
    return {
        origin: draw_pool(source, size, recipe.seed, template) for origin, source in sources.items()
    }


def _find(origin: Origin) -> DataSource:
    if isinstance(origin, LocalFile):
        return local_source(origin)
    from reap_hub.data.hub import hub_source  # Importing `datasets` takes a second or more.

    return hub_source(origin)


def _hold_outs(recipe: Recipe, calibration: list[_Request]) -> list[_Request]:
    shares = equal_shares(0 if recipe.no_eval else recipe.eval_samples, len(calibration))
    return [_Request(each.spec, rows) for each, rows in zip(calibration, shares, strict=True)]


def _spared(
    count: int, candidates: list[Text], calibration: list[_Request], texts: dict[Origin, list[Text]]
) -> int:
    """How many of `count` rows evaluation may take, if calibration draws on the same rows."""
    offered = set(candidates)
    for request in calibration:
        if set(texts[request.spec.origin]) == offered:
            count = _hold_out_count(len(offered), request.rows, count)
    return count


def _hold_out_count(available: int, calibration_rows: int, count: int) -> int:
    if available >= calibration_rows + count:
        return count
    return min(count, max(available // 10, 1), available - 1)


def _reserve(rows: Iterable[Tokens], reserved: set[bytes]) -> Iterator[Tokens]:
    for row in rows:
        if len(row) >= 2 and row.tobytes() not in reserved:
            reserved.add(row.tobytes())
            yield row


def _corpus(parts: Sequence[tuple[Pool, list[Tokens]]], labels: dict[Origin, str]) -> Corpus:
    uses, names = [], []
    for pool, rows in parts:
        origin = pool.source.origin
        names.append(name := labels.get(origin, origin.name))
        repeats = names.count(name)
        # A commit would lead to its dataset. A file's hash leads nowhere.
        has_revision = isinstance(origin, LocalFile) or origin not in labels
        uses.append(
            DataUse(
                name=name if repeats == 1 else f"{name} ({repeats})",
                revision=pool.source.revision if has_revision else None,
                rows=len(rows),
                tokens=sum(map(len, rows)),
                skipped_rows=pool.skipped_rows,
                demo=origin == LocalFile(SAMPLE_PATH),
            )
        )
    indexed = (Row(index, row) for index, (_, rows) in enumerate(parts) for row in rows)
    return Corpus(tuple(indexed), tuple(uses))
