"""Nothing of the user's is deleted or replaced."""

import json
import shutil
from pathlib import Path

import pytest

import reap_hub
from reap_hub import Recipe, surgery
from reap_hub.errors import OptionError
from tests.publishing.job import contents

MINE = ["notes.txt", "thesis/one.tex", "train.py", "mine.gguf", "model-backup.safetensors"]


@pytest.mark.parametrize(
    "words",
    [
        ["prune", "src", "", "--overwrite"],
        ["prune", "src", " ", "--overwrite"],
        ["prune", "", "out"],
        ["push", "src", ""],
        *(
            ["prune", "src", "out", f"--{name}="]
            for name in ("outputs", "work-dir", "config", "card-template", "scores", "task-path")
        ),
        ["prune", "src", "out", "--calibration", ""],
        ["verify", ""],
        ["card", ""],
        ["card", "src", "--card-template="],
    ],
)
def test_an_empty_path_is_refused(words, run):
    before = contents(Path())
    assert "empty" in run(*words, exits=2)
    assert contents(Path()) == before


def test_an_empty_path_is_refused_in_python(run):
    run("prune", "src", "out")
    for call in (
        lambda: reap_hub.prune("src", "", Recipe(calibration="c.jsonl", overwrite=True)),
        lambda: reap_hub.verify("out", source=""),
        lambda: surgery.publish_folder("src", surgery.Folder("", overwrite=True), title=""),
        lambda: surgery.publish_folder("", surgery.Folder("new"), title=""),
    ):
        with pytest.raises(OptionError, match="empty"):
            call()


@pytest.mark.parametrize("review", [False, True])
def test_overwrite_leaves_other_files_on_the_hub(review, hub, run, write, private):
    shutil.copytree("src", "old")
    for name in (*MINE, "merges.txt", ".eval_results/gsm8k.yaml"):
        write(f"old/{name}")
    private("me/out", "old")
    run("push", "src", "me/out", "--overwrite", *["--review"] * review)
    if review:
        run("publish", "me/out", "--pr=1", f"--commit={hub.repos['me/out'].sha('refs/pr/1')}")
    run("prune", "src", "fresh")
    assert hub.files("me/out").keys() == {*contents(Path("fresh")), *MINE}
    run("verify", "me/out", "--source=src")


def test_overwrite_leaves_other_files_in_a_folder(run, write):
    run("prune", "src", "out", "--max-shard-size=1MB")
    for name in (*MINE, "merges.txt"):
        write(f"out/{name}")
    shutil.copy("c.jsonl", "out/rows.jsonl")
    run("prune", "src", "out", "--calibration", "out/rows.jsonl", "--keep=8", "--overwrite")
    run("prune", "src", "fresh")
    assert contents(Path("out")).keys() == {*contents(Path("fresh")), *MINE, "rows.jsonl"}


@pytest.mark.parametrize("name", ["README.md", "config.json", "LICENSE"])
def test_overwrite_does_not_take_a_project_for_a_model(name, run, write, no_compute):
    write("src/LICENSE", "terms")
    write(f"project/{name}")
    no_compute()
    assert name in run("prune", "src", "project", "--overwrite", exits=6)
    assert contents(Path("project")) == {name: b"mine"}


@pytest.mark.parametrize("command", ["prune", "push"])
def test_a_file_of_the_same_name_and_size_is_not_lost(command, hub, run, write, private):
    shutil.copytree("src", "me/out")
    write("me/out/notes.txt")
    private("me/out", "me/out")
    write("src/notes.txt", "ours")
    words = [command, "src", "me/out", "--overwrite", "--include=notes.txt"]
    assert "notes.txt" in run(*words, exits=6)
    assert Path("me/out/notes.txt").read_bytes() == hub.files("me/out")["notes.txt"] == b"mine"
    write("src/notes.txt")
    run(*words)


@pytest.mark.parametrize(
    "option",
    [
        "--scores=out",
        "--config=out/reap_recipe.yaml",
        "--card-template=out/README.md",
        "--calibration=out/merges.txt",
    ],
)
def test_a_runs_inputs_are_never_replaced(option, run):
    run("prune", "src", "out")
    shutil.copy("c.jsonl", "out/merges.txt")
    before = contents(Path("out"))
    data = ["--calibration=c.jsonl"] * ("template" in option)
    words = ["prune", "src", "out", option, *data, "--no-eval", "--overwrite"]
    assert "this run reads" in run(*words, plain=True, exits=6)
    assert contents(Path("out")) == before


@pytest.mark.parametrize("name", ["README.md", "result.json", "reap_report.json"])
def test_outputs_replace_only_their_own(name, run, write, no_compute):
    write(f"extra/{name}")
    no_compute()
    assert name in run("prune", "src", "out", "--outputs=extra", exits=6)
    assert contents(Path("extra")) == {name: b"mine"}


def test_outputs_are_replaced_until_they_are_edited(run, write):
    for keep in (8, 10):
        run("prune", "src", f"out-{keep}", f"--keep={keep}", "--outputs=extra")
    assert Path("extra/README.md").read_bytes() == Path("out-10/README.md").read_bytes()
    write("extra/README.md", Path("extra/README.md").read_text() + "My note\n")
    run("prune", "src", "out", "--outputs=extra", exits=6)
    assert "README.md" in run("prune", "src", "out", "--outputs=out-8", exits=6)


@pytest.mark.parametrize("folder", ["src", "src/results", "link"])
def test_outputs_never_go_into_the_source(folder, run):
    Path("link").symlink_to("src")
    before = contents(Path("src"))
    assert "source" in run("prune", "src", "out", f"--outputs={folder}", exits=6)
    assert contents(Path("src")) == before


@pytest.mark.parametrize(("folder", "location"), [("out", "."), ("out/ci", "..")])
def test_a_result_within_the_model_holds_no_local_path(folder, location, run):
    for _ in range(2):
        run("prune", "src", "out", f"--outputs={folder}", "--overwrite")
    result = json.loads(Path(folder, "result.json").read_text())
    assert (result["location"], result["passed"]) == (location, None)
