import numpy as np
import pytest

from reap_hub.data.corpus import fingerprint
from reap_hub.data.load import load_data
from reap_hub.errors import DataError
from reap_hub.recipe import Recipe
from tests.data.support import TOKENIZER, chat, load, numbered, prose, templated, texts, write

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def test_rows_that_fit_are_drawn_as_in_the_first_release(tmp_path):
    """Staged runs are found by these digests. Never regenerate them."""
    exchanges = [{"prompt": f"Q{n}", "response": f"A{n}"} for n in range(40)]
    mix = [write(tmp_path / "a.jsonl", numbered(500)), write(tmp_path / "b.csv", exchanges)]
    data = load([*mix, "sample"], templated(TEMPLATE), 4096, samples=200)
    digests = f"{data.calibration.digest[:16]} {data.evaluation.digest[:16]}"
    assert digests == "cb6cc46f6234ee27 111733d24e8ae89c"


@pytest.mark.parametrize("length", [100, 700, 20_000])
@pytest.mark.parametrize("change", [lambda t: t + " ", str.upper, lambda t: t.replace(" ", "\n ")])
def test_a_copy_in_other_spacing_or_case_is_not_held_out(change, length):
    rows = [prose(length, n) for n in range(30)]
    data = load([rows], eval_data=[list(map(change, rows))], eval_samples=3, max_length=256)
    seen = "".join("".join(texts(data.calibration)).split())
    held_out = ["".join(text.lower().split()) for text in texts(data.evaluation)]
    assert len(held_out) == 3 and not any(text[:40] in seen for text in held_out)


def test_one_book_serves_both_without_overlap(tmp_path):
    data = load(write(tmp_path / "a.txt", [{"text": prose(512 * 50 - 1)}]))
    assert (len(data.calibration.rows), len(data.evaluation.rows)) == (45, 5)
    assert not any(text[:40] in "".join(texts(data.calibration)) for text in texts(data.evaluation))


@pytest.mark.parametrize("named", [False, True])
def test_every_source_is_evaluated(named):
    sources = [numbered(20, f"part {n}") for n in range(66)]
    data = load(sources, samples=132, eval_data=sources if named else ())
    assert [use.rows for use in data.evaluation.sources] == [1] * 66


def evaluated(rows, earlier, tokenizer=TOKENIZER):
    """With a report that holds the first 64 tokens of each text in `earlier`."""
    used = {fingerprint(np.array(tokenizer.encode(text)[:64], np.int32)) for text in earlier}
    recipe = Recipe(calibration="sample:1", eval_data=rows, eval_samples=999)
    return texts(load_data(recipe, tokenizer, 64, used).evaluation)


def test_scores_spare_the_starts_of_long_rows():
    rows = [prose(150, n) for n in range(20)]
    drawn = evaluated([rows], rows)
    assert len(drawn) >= 20
    assert not any(text[:16] in row[:64] for text in drawn for row in rows)


def test_scores_spare_the_lines_of_a_text_file(tmp_path):
    lines = numbered(50)
    with pytest.raises(DataError, match="no usable rows for evaluation"):
        evaluated(write(tmp_path / "a.txt", lines), [row["text"] for row in lines[5:]])


@pytest.mark.parametrize("more", [{}, {"thinking": "Well."}])
def test_scores_spare_conversations_that_were_rendered_otherwise(more):
    rows = [chat(f"Q{n}", prose(99, n), **more) for n in range(10)]
    earlier = [f"[user]Q{n}[assistant]{prose(99, n)}" for n in range(1, 10)]
    assert [text[:8] for text in evaluated(rows, earlier, templated(TEMPLATE))] == ["[user]Q0"]


def test_scores_hold_out_the_same_windows_again(tmp_path):
    path = write(tmp_path / "a.txt", [{"text": prose(30_000)}])
    first = load(path)
    used = {fingerprint(row.tokens) for row in first.calibration.rows}
    again = load_data(Recipe(calibration=path), TOKENIZER, 512, used)
    assert again.evaluation.digest == first.evaluation.digest
