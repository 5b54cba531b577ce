"""What a release stored opens whole in every later one. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import pytest

import reap_hub
from reap_hub import Recipe, Report
from reap_hub.card.render import render_card
from reap_hub.errors import ModelError, OptionError
from tests.pipeline.test_resume import Watch

FORMAT_1 = Path(__file__).with_name("format-1")


def holds(loaded, stored):
    if isinstance(stored, dict):
        return all(holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return all(holds(*pair) for pair in zip(loaded, stored, strict=True))
    return loaded == stored


def test_format_1():
    content = (FORMAT_1 / "reap_report.json").read_bytes()
    report = Report.from_json(content)
    assert holds(json.loads(report.to_json()), json.loads(content))
    assert Recipe.load(FORMAT_1 / "reap_recipe.yaml") == report.recipe
    assert b"12 of its 16 experts" in render_card(report)["README.md"]


def test_a_later_format_asks_for_an_upgrade():
    content = json.loads((FORMAT_1 / "reap_report.json").read_bytes()) | {"format_version": 99}
    with pytest.raises(ModelError, match="upgrade"):
        Report.from_json(json.dumps(content).encode())


def test_a_staged_run_of_format_1_is_finished(hub, tmp_path, monkeypatch):
    hub.seed("acme/moe", FORMAT_1 / "source")
    staging = shutil.copytree(FORMAT_1 / "staging", tmp_path / "out" / ".reap-staging")
    (shard, *_) = sorted(staging.rglob("*.safetensors"))
    inode, watch = shard.stat().st_ino, Watch(monkeypatch)
    recipe = Recipe(calibration=FORMAT_1 / "rows.jsonl", max_shard_size="100KB")
    reap_hub.prune("acme/moe", tmp_path / "out", recipe)
    assert watch.num_scored == 0 and (tmp_path / "out" / shard.name).stat().st_ino == inode
    reap_hub.verify(tmp_path / "out")


def test_the_scores_and_the_recipe_of_a_folder_serve(mixtral, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_1)
    stored = Report.from_json(Path("of-folder/reap_report.json").read_bytes())
    rescored = Recipe(scores="of-folder", no_eval=True)
    assert reap_hub.prune("source", tmp_path / "a", rescored).report.layers == stored.layers
    with pytest.raises(OptionError, match="other weights"):
        reap_hub.prune(mixtral, tmp_path / "b", rescored)
    again = reap_hub.prune("source", tmp_path / "c", Recipe.load("of-folder/reap_recipe.yaml"))
    assert [x.kept for x in again.report.layers] == [x.kept for x in stored.layers]
