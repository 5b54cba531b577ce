import shutil
from pathlib import Path

import pytest

from reap_hub import cli


@pytest.fixture(autouse=True)
def project(hub, tiny, texts, tmp_path, monkeypatch):
    """The current folder holds a model in `src` and text in `c.jsonl`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("mixtral"), "src")
    shutil.copy(texts["calibration"], "c.jsonl")


@pytest.fixture
def run(capsys):
    """Runs the command on `c.jsonl` without evaluating, unless `plain`. Gives what it printed."""

    def run(*words, exits=0, plain=False):
        quick = [] if plain or words[0] not in ("push", "prune", "plan") else ["--no-eval"]
        quick += ["--calibration=c.jsonl"] * (bool(quick) and "--calibration" not in words)
        code = cli.run([*map(str, words), *quick])
        printed = "".join(capsys.readouterr())
        assert code == exits, printed
        return printed

    return run


@pytest.fixture
def write():
    def write(path, content="mine"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(content)

    return write


@pytest.fixture
def private(hub):
    def seed(repo_id, folder):
        commit = hub.seed(repo_id, folder)
        hub.repos[repo_id].private = True
        return commit

    return seed


@pytest.fixture
def no_compute(monkeypatch):
    return lambda: monkeypatch.setattr("reap_hub.commands.prune.compute", None)
