import json
import logging
import shutil

import pytest

import reap_hub
from reap_hub.cli import run
from tests.data import templates
from tests.data.support import chat, numbered, prose, write


@pytest.fixture
def data(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", [{"id": "a", "dialog": chat("Q", prose(99, 1))["messages"]}] * 4)
    write(tmp_path / "b.jsonl", numbered(4, "\x1b"))
    options = ["--calibration", "a.jsonl,b.jsonl", "--max-length", "64", "--no-eval"]
    return lambda *more: run(["data", str(tiny("mixtral")), *options, *more])


def test_it_shows_each_source(data, capsys):
    assert data() == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:3] == [
        "Calibration Columns Rows Tokens Share Cut",
        "a.jsonl dialog 4 256 90.1% 4",
        "b.jsonl text 4 28 9.9% 0",
    ]
    assert lines[4:6] == ["A row of a.jsonl:", "User: Q"]
    assert lines[-1].startswith("\\x1b 0000")


def test_it_exports_the_rows_and_spares_its_inputs(data, tmp_path):
    assert data("--out", "rows.jsonl") == data("--out", "rows.txt") == 0
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [len(row["input_ids"]) for row in rows] == [64] * 4 + [7] * 4
    assert (tmp_path / "rows.txt").read_text() == "".join(row["text"] + "\n\n" for row in rows)
    assert (data("--out", "a.jsonl"), data("--out", "rows.csv")) == (6, 2)


def test_a_run_counts_its_rows_and_records_neither_them_nor_a_path(tiny, tmp_path, caplog):
    (tmp_path / "hideout").mkdir()
    (template := tmp_path / "hideout/t.jinja").write_text(templates.R1)
    rows = [chat("Confidential", prose(99, n)) for n in range(20)]
    recipe = reap_hub.Recipe(calibration=rows, chat_template=template, max_length=64)
    source = shutil.copytree(tiny("mixtral"), tmp_path / "source")
    with caplog.at_level(logging.INFO, "reap_hub"):
        reap_hub.prune(source, tmp_path / "out", recipe)
    assert "rows in memory  messages" in caplog.text
    recorded = b"".join(file.read_bytes() for file in (tmp_path / "out").glob("*.*"))
    assert b"18, 18 cut" in recorded
    assert b"chat-template: t.jinja" in recorded
    assert b"hideout" not in recorded and b"Confidential" not in recorded
