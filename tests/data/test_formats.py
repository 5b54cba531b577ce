import pytest

from reap_hub.data import formats, scan
from reap_hub.errors import DataError
from tests.data.support import load, numbered, read, texts, write

FORMATS = ["jsonl", "json", "csv", "tsv", "parquet", "arrow", "jsonl.gz", "json.gz"]


@pytest.mark.parametrize("kind", FORMATS)
def test_format_name_and_empty_rows_do_not_change_the_draw(tmp_path, kind):
    rows = numbered(60, '안녕, "row";')
    clean = load(write(tmp_path / "a.jsonl", rows), samples=20, eval_samples=5)
    gappy = [{"text": " "}, *rows[:7], {"text": " "}, *rows[7:]]
    other = load(write(tmp_path / "x" / f"b, c (1).{kind}", gappy), samples=20, eval_samples=5)
    assert other.calibration.digest == clean.calibration.digest
    assert other.evaluation.digest == clean.evaluation.digest
    assert other.calibration.sources[0].skipped_rows == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"text": "één"}\r\n\r\n{"Text": "two, 2", "id": 2}'),
        ("a.jsonl", '"één"\n"two, 2"\n'),
        ("a.json", '\ufeff["één",\r\n "two, 2"]'),
        ("a.json", '{"data": [{"text": "één"}, {"text": "two, 2"}]}'),
        ("a.json", '{"text": "één"}\n\n{"text": "two, 2"}\n'),
        ("a.csv", '\ufefftext\r\néén\r\n\r\n"two, 2"\r\n'),
        ("a.csv", "\nid; TEXT ;note\n1;één;x\n;;\n2;two, 2;y\n"),
        ("a.csv", 'id,sentence,,\n1,één,,\n2,"two, 2",,\n'),
        ("a.csv", 'id, text\n1, één\n2, "two, 2"\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == ["two, 2", "één"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"", "no usable rows: it is empty"),
        ("a.csv", b"", "no usable rows: it is empty"),
        ("a.jsonl", b'{"text": ""}\n{"text": null}\n', "no usable rows: all 2"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        ("a.txt", "één".encode("utf-16"), "not UTF-8"),
        ("a.csv", "text\néén".encode("cp1252"), "not UTF-8"),
        ("a.csv", b"My export\ntext,id\na,1\n", "first line must name the columns"),
        ("a.csv", b"text\none, two\n", "row 2 has 2 cells"),
        ("a.csv", b'text\n"one\ntwo\n', "unexpected end of data"),
        ("a.csv", b"This file starts with a row instead of a header.\nMore.", "looks like a row"),
        ("a.csv", b"My export\n\ntext\none\n", "header is not on the first line"),
        ("a.csv", b"sep=,\nquestion,answer\na,b\n", "header is not on the first line"),
        ("a.csv", b"text,text\na,b\n", "repeats a name"),
        ("a.parquet", b"not a table", "Cannot read a.parquet as parquet"),
        ("a.jsonl.gz", b"not zipped", "Cannot read a.jsonl.gz"),
        ("a.xlsx", b"PK\0", "it is binary"),
        ("a.jsonl.gz", b"\x1f\x8b\x08" + bytes(7) + b"\xff" * 60, "Cannot read a.jsonl.gz"),
        ("a.jsonl.zst", b"not zipped", "Cannot read a.jsonl.zst"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        read(tmp_path / name)


def test_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_LINE", 100)
    with pytest.raises(DataError, match="a line is longer"):
        read(write(tmp_path / "a.jsonl", [{"text": "x" * 200}]))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", ["jsonl", "arrow", "parquet", "csv", "jsonl.gz"])
def test_a_sorted_corpus_is_sampled_all_over(tmp_path, monkeypatch, kind, large):
    if large:
        monkeypatch.setattr(scan, "READ_WHOLE", 1000)
    path = write(tmp_path / f"a.{kind}", numbered(20_000))
    drawn = read(path, samples=200)
    assert len(set(drawn)) == 200
    assert {int(text[4:]) // 2000 for text in drawn} == set(range(10))
    assert drawn == read(path, samples=200) != read(path, samples=200, seed=1)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_large_file_is_read_in_part_unless_all_of_it_is_wanted(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(scan, "READ_WHOLE", 1000)
    rows = numbered(20_000)
    path = write(tmp_path / f"a.{kind}", rows, row_group_size=700)
    files = [formats.DataFile(path.name, path.stat().st_size, lambda: path.open("rb"))]

    def scanned(count):
        return [row for place in scan.places(files, count, 0) for row in formats.read_rows(*place)]

    assert len(scanned(100)) <= 65 * 128
    assert scanned(20_000) == rows


def test_line_breaks_inside_a_cell_survive(tmp_path):
    data = load(write(tmp_path / "a.csv", [{"text": "a\n\nb\u2028c"}]), no_eval=True)
    assert texts(data.calibration) == ["a\n\nb\u2028c"]
