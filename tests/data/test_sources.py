import json
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.feather
import pytest

from reap_hub.data import formats, scan
from reap_hub.data.spec import local_files
from reap_hub.errors import DataError, OptionError
from tests.data.support import TOKENIZER, chat, load, numbered, prose, read, texts, write

ROWS = numbered(30)
TEXTS = [row["text"] for row in ROWS]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["code.txt", "code.go", "code"])
def test_running_text_is_cut_into_windows(tmp_path, name, newline):
    code = "".join(f"func step{n}() int {{\n\treturn step{n + 1}()\n}}\n\n" for n in range(900))
    (tmp_path / name).write_text("\ufeff" + code, newline=newline)
    assert read(tmp_path / name) == sorted(code[n : n + 512] for n in range(0, len(code), 512))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", ["txt", "txt.gz", "jsonl", "parquet", "csv"])
def test_a_book_on_one_line_is_sampled_throughout(tmp_path, monkeypatch, kind, large):
    if large:
        monkeypatch.setattr(scan, "READ_WHOLE", 1000)
    book = " ".join(f"é{n:05}" for n in range(50_000))
    drawn = read(write(tmp_path / f"a.{kind}", [{"text": book}]), samples=40, max_length=256)
    assert len(drawn) == 40 and min(map(len, drawn)) > 200
    assert {int(text.split()[1][1:]) // 10_000 for text in drawn} == set(range(5))


def test_a_large_draw_sees_the_ends_of_documents_just_over_a_row():
    drawn = read(
        [{"text": f"{n} {prose(90, n)} END"} for n in range(99)], samples=40, max_length=64
    )
    assert 10 < sum(text.endswith("END") for text in drawn) < 30


@pytest.mark.parametrize("kind", ["jsonl", "json", "chat"])
def test_what_is_kept_does_not_follow_the_length_of_rows(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(formats, "WHOLE_JSON", 1000)
    monkeypatch.setattr("reap_hub.data.pool._HEAD_ROWS", 2)
    book = prose(1000) * 300
    rows = [chat(f"{n}", book) if kind == "chat" else {"text": f"{n} {book}"} for n in range(60)]
    path = write(tmp_path / f"a.{kind.replace('chat', 'jsonl')}", rows)
    tracemalloc.start()
    try:
        assert len(read(path, samples=50, max_length=32)) == 50
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_large_json_document_gives_the_same_rows(tmp_path, monkeypatch, wrapped):
    monkeypatch.setattr(formats, "WHOLE_JSON", 50)
    (tmp_path / "a.json").write_text(json.dumps({"tags": [1], "data": ROWS} if wrapped else ROWS))
    assert read(tmp_path / "a.json") == TEXTS


def test_arrow_as_pandas_writes_it_and_zstandard(tmp_path):
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), tmp_path / "a.arrow")
    for name in ("a.arrow", write(tmp_path / "a.jsonl", ROWS).name):
        with pa.CompressedOutputStream(str(tmp_path / f"{name}.zst"), "zstd") as file:
            file.write((tmp_path / name).read_bytes())
        assert read(tmp_path / name) == read(tmp_path / f"{name}.zst") == TEXTS


def test_token_ids_are_used_as_they_are_less_their_padding():
    row = {"url": "a/b", "input_ids": [1, 7, 8, 0], "attention_mask": [1, 1, 1, 0]}
    (used,) = load([row | {"labels": [-100, -100, 8, -100]}], no_eval=True).calibration.rows
    assert (used.tokens.tolist(), used.assistant.tolist()) == ([1, 7, 8], [False, False, True])
    long = load([{"input_ids": list(range(10))}], max_length=4, no_eval=True).calibration.rows
    assert sorted(row.tokens.tolist() for row in long) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize("spec", ["data/rows", "data/rows/**/*.*", "data/*", "Mine=data/r?ws:30"])
def test_a_folder_or_glob_is_not_a_hub_dataset(hub, tmp_path, monkeypatch, caplog, spec):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "data/rows"
    files = [write(folder / "a.jsonl", ROWS[:9]), write(folder / "b/c.parquet", ROWS[9:])]
    write(folder / ".hidden.jsonl", ROWS)
    (folder / "README.md").write_text("About")
    (folder / "logo.png").write_bytes(b"\x89PNG\0")
    assert read(spec) == TEXTS and not hub.log
    assert "binary files are left out (1: logo.png)" in caplog.text
    assert set(local_files([f"{spec},a/b,gone.jsonl,X=<withheld>"])) > set(files)
    assert "data" not in repr(load(spec).calibration_specs)


def test_what_datasets_saves_and_holds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:2])
    train.save_to_disk("one", num_shards=2)
    datasets.DatasetDict(train=train, test=test).save_to_disk("both")
    assert read("one") == read("both") == read(train.with_format("numpy")) == read(ROWS) == TEXTS
    assert read("both(test)") == read("both/test") == TEXTS[:2]
    assert read([test, "both/test", [TEXTS[0]]]) == [TEXTS[0]] * 3 + [TEXTS[1]] * 2
    with pytest.raises(OptionError, match="--calibration"):
        read(datasets.DatasetDict(train=train))
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match="empty holds no data file"):
        read("empty")


def test_rows_in_memory_are_withheld():
    data = load([chat("Q", f"{n}")["messages"] for n in range(20)])
    assert data.calibration_specs == ("rows in memory=<withheld>",)
    assert TOKENIZER.decode(data.evaluation.rows[0].tokens).startswith("User: Q")
    assert len(texts(data.calibration)) == 18
