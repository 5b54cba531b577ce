"""Nothing private leaves the machine."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi

import reap_hub
from reap_hub import Recipe, surgery
from reap_hub.checkpoint.model_files import model_files
from reap_hub.errors import OptionError
from reap_hub.publishing import repo as repo_module

SECRETS = [
    *("hf_token.txt", "secrets.env", "id_rsa", "data/train.jsonl", "notes.ipynb", "train.py"),
    *("wandb_config.json", "LICENSE_KEY.txt", "backup/config.json", "customer-x.gguf"),
    *("churn.model", "activations.safetensors", ".env", "nohup.out"),
]
OWN = ["LICENSE", "NOTICE.md", "LICENSE-MODEL", "chat_template.jinja", "merges.txt"]


def everything_in(hub, repo_id):
    """Of every commit: names, content and messages."""
    commits = hub.repos[repo_id].commits
    files = (item for commit in commits for item in hub.files(repo_id, commit).items())
    return b"".join(name.encode() + content for name, content in files) + repr(commits).encode()


@pytest.mark.parametrize("source", ["src", "corp/moe"])
def test_only_a_models_files_go_along(source, hub, run, write, private):
    for name in (*SECRETS, *OWN, "docs/guide.md"):
        write(f"src/{name}")
    shutil.copy("c.jsonl", "src/chats.jsonl")
    private("corp/moe", "src")
    options = ["--calibration", "src/chats.jsonl", "--include", "docs/*.md"]
    for printed in (run("plan", source, *options), run("push", source, "me/out", *options)):
        assert [name for name in (*SECRETS, "chats.jsonl") if name not in printed] == []
    files = hub.files("me/out")
    assert {*OWN, "docs/guide.md", "tokenizer.json"} <= files.keys() and "chats.jsonl" not in files
    published = everything_in(hub, "me/out")
    assert [name for name in SECRETS if name.encode() in published] == []
    run("verify", "me/out", "--source", source)
    assert "matches no file" in run("plan", source, "--include", "*.png", exits=2)


def test_a_log_that_grows_during_the_run_does_no_harm(write, texts):
    reap_hub.prune("src", "out", Recipe(**texts), progress=lambda s: write("src/nohup.out", s.name))
    assert not Path("out/nohup.out").exists()


def test_code_goes_along_with_what_it_imports():
    files = {
        "config.json": json.dumps({"auto_map": {"AutoModel": "modeling_x.X"}, "data": "rows.json"}),
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": [None, "tok.Tok"]}}),
        "modeling_x.py": "import secrets\nfrom .ops.fused import f\nfrom . import rope",
        "ops/fused.py": "def f():\n    from ..util import g",
        "tok.py": "NAMES = {'vocab_file': 'words.bpe', 'log': 'rows.json'}",
        **dict.fromkeys(["ops/__init__.py", "rope.py", "util.py", "words.bpe"], ""),
    }
    others = dict.fromkeys(["secrets.py", "train.py", "ops/test.py", "rows.json"], "")
    assert model_files(files | others, lambda name: files[name].encode()) == set(files)


def test_surgery_publishes_only_a_models_files(hub, write):
    for name in (*SECRETS, "README.md", "scores.csv"):
        write(f"src/{name}")
    surgery.publish_folder("src", surgery.Repo("me/out"), title="Add", include=["*.csv"])
    files = hub.files("me/out").keys()
    assert not files & set(SECRETS) and {"README.md", "scores.csv", "config.json"} <= files


def test_private_names_stay_private(hub, run, write, private):
    link = "https://huggingface.co/corp/secret-moe/blob/main/LICENSE"
    write("src/README.md", f"---\nlicense: other\nlicense_link: {link}\n---\n")
    write("set/train.jsonl", Path("c.jsonl").read_text())
    private("corp/secret-moe", "src")
    private("datasets/corp/secret-set", "set")
    options = ["--calibration", "corp/secret-set", "--max-length=32"]
    run("push", "corp/secret-moe", "me/secret-first", *options, plain=True)
    again = ["--scores=me/secret-first", "--keep=8", "--public", "--no-eval"]
    run("push", "corp/secret-moe", "me/out", *again, plain=True)
    run("push", "corp/secret-moe", "me/direct", *options, "--public", plain=True)
    for target in ("me/out", "me/direct"):
        assert b"secret" not in everything_in(hub, target)
        card = hub.files(target)["README.md"]
        assert b"private dataset" in card and b"license_link: LICENSE" in card
    assert "--source" in run("verify", "me/out", exits=2)
    run("verify", "me/out", "--source=corp/secret-moe")
    Path("recipe.yaml").write_bytes(hub.files("me/direct")["reap_recipe.yaml"])
    assert "Give SOURCE" in run("prune", "--config=recipe.yaml", "out", plain=True, exits=2)
    words = ["prune", "--config=recipe.yaml", "corp/secret-moe", "out"]
    assert "--calibration" in run(*words, plain=True, exits=2)
    run(*words, *options, plain=True)


def test_scores_do_not_pass_on_the_name_of_a_private_dataset(hub, run, write):
    write("set/train.jsonl", Path("c.jsonl").read_text())
    hub.seed("datasets/corp/secret-set", "set")
    run("prune", "src", "first", "--calibration", "corp/secret-set")
    run("prune", "src", "named", "--scores=first", "--no-eval", plain=True)
    assert "secret-set" in Path("named/README.md").read_text()
    hub.repos["datasets/corp/secret-set"].private = True
    run("push", "src", "me/out", "--scores=first", "--no-eval", plain=True)
    assert b"secret" not in everything_in(hub, "me/out")


def test_a_label_stands_for_its_source(hub, run, write):
    write("lang=ko/acme-tickets.jsonl", Path("c.jsonl").read_text())
    data = "lang=ko/acme-tickets.jsonl"
    options = [f"--calibration=Support chats={data}:12", f"--eval-data={data}", "--eval-samples=2"]
    run("push", "src", "me/out", *options, plain=True)
    report = reap_hub.Report.from_json(hub.files("me/out")["reap_report.json"])
    assert [report.calibration[0].name, report.evaluation.worst.name] == ["Support chats"] * 2
    assert b"tickets" not in everything_in(hub, "me/out")


def commit(name, revision="main", **options):
    HfApi().upload_file(
        path_or_fileobj=b"mine", path_in_repo=name, repo_id="me/out", revision=revision, **options
    )


@pytest.mark.parametrize("place", ["main", "deleted", "branch", "tag", "pull request", "card"])
def test_a_repo_with_foreign_files_in_its_past_stays_private(place, hub, run, no_compute):
    run("push", "src", "me/out")
    if place in ("branch", "tag"):
        HfApi().create_branch("me/out", branch="side")
    name = "README.md" if place == "card" else "train.jsonl"
    commit(name, "side" if place in ("branch", "tag") else "main", create_pr=place[0] == "p")
    if place == "deleted":
        HfApi().delete_file(name, "me/out")
    if place == "tag":
        HfApi().create_tag("me/out", tag="v1", revision="side")
        HfApi().delete_branch("me/out", branch="side")
    refs = dict(hub.repos["me/out"].refs)
    no_compute()
    printed = run("push", "src", "me/out", "--overwrite", "--public", exits=6)
    assert name in printed and "new repo" in printed
    assert hub.repos["me/out"].private and hub.repos["me/out"].refs == refs


def test_a_past_of_its_own_may_be_opened(hub, run, write):
    write("src/notes.txt")
    run("push", "src", "me/out", "--include=notes.txt")
    run("card", "me/out")
    run("push", "src", "me/out", "--keep=8", "--overwrite", "--public")
    assert not hub.repos["me/out"].private


def test_what_an_unscreened_run_copied_is_not_opened(hub, run, write, monkeypatch):
    write("src/id_rsa")
    marked = repo_module.with_marks
    with monkeypatch.context() as patch:
        patch.setattr(
            repo_module, "with_marks", lambda *a: marked(*a).removesuffix("\nReap-Screened: 1")
        )
        run("push", "src", "me/leaky", "--include=id_rsa")
        run("push", "src", "me/clean")
    assert "id_rsa" in run("push", "src", "me/leaky", "--overwrite", "--public", exits=6)
    run("push", "src", "me/clean", "--overwrite", "--public")


def test_a_file_that_arrives_during_the_run_keeps_the_repo_private(hub, texts):
    def progress(step):
        if step.name == "publishing":
            commit("train.jsonl", create_pr=True)

    with pytest.raises(reap_hub.ReapHubError, match=r"train\.jsonl"):
        reap_hub.push("src", "me/out", Recipe(public=True, **texts), progress=progress)
    assert hub.repos["me/out"].private


def test_publish_opens_a_reviewers_edit_and_nothing_else(hub, run):
    run("push", "src", "me/out", "--review")
    commit("README.md", "refs/pr/1")
    repo = hub.repos["me/out"]
    words = ["publish", "me/out", "--pr=1", f"--commit={repo.sha('refs/pr/1')}", "--public"]
    HfApi().create_branch("me/out", branch="side")
    commit("train.jsonl", "side")
    assert "train.jsonl" in run(*words, exits=6)
    assert repo.private and "config.json" not in hub.files("me/out")
    HfApi().delete_branch("me/out", branch="side")
    run(*words)
    assert not repo.private


def test_superseded_pull_requests_are_closed(hub, run):
    run("push", "src", "me/out", "--review")
    HfApi().create_pull_request("me/out", "Someone else's")
    run("push", "src", "me/out", "--review", "--keep=8")
    assert [pull["status"] for pull in hub.repos["me/out"].pulls] == ["closed", "draft", "open"]
    run("push", "src", "me/out", "--keep=10")
    assert [pull["status"] for pull in hub.repos["me/out"].pulls] == ["closed", "draft", "closed"]


@pytest.mark.parametrize(
    "line",
    [
        "public: true",
        "overwrite: true",
        "skip-gate: true",
        "trust-remote-code: true",
        "task-path: tasks",
        "include: '*'",
        "card-template: token",
        "card-template: link.jinja",
        "card-template: ../elsewhere.jinja",
    ],
)
def test_a_recipe_is_not_consent(line, hub, run, write):
    write("token", "hf_secret")
    Path("link.jinja").symlink_to("token")
    write("r.yaml", f"source: src\n{line}\n")
    flag = "--" + line.partition(":")[0]
    assert f"asks for {flag}." in run("push", "--config=r.yaml", "me/out", exits=2)
    with pytest.raises(OptionError, match=flag):
        reap_hub.push("src", "me/out", Recipe.load("r.yaml").replace(keep=8))
    assert not hub.repos


def test_the_caller_can_grant_what_a_recipe_asks_for(hub, run, write):
    write("cards/ours.jinja", "Our own card")
    write("r.yaml", "source: src\npublic: true\ncard-template: cards/ours.jinja\n")
    assert "asks for --public." in run("plan", "--config=r.yaml")
    run("push", "--config=r.yaml", "me/out", "--public")
    assert b"Our own card" in hub.files("me/out")["README.md"]
    assert not hub.repos["me/out"].private
    assert not Recipe.load("r.yaml").replace(public=True).unconfirmed


def test_neither_a_recipe_nor_a_report_runs_code(run, write):
    report = reap_hub.prune("src", "out", Recipe(calibration="c.jsonl")).report
    stored = json.loads(report.to_json())
    stored["recipe"]["trust_remote_code"] = True
    write("src/tok.py", "open('RAN', 'w').close()\n")
    config = {"tokenizer_class": "Tok", "auto_map": {"AutoTokenizer": [None, "tok.Tok"]}}
    write("src/tokenizer_config.json", json.dumps(config))
    write("r.yaml", "source: src\ntrust-remote-code: true\n")
    assert "--trust-remote-code" in run("plan", "--config=r.yaml")
    assert "--trust-remote-code" in run("data", "--config=r.yaml", exits=2)
    with pytest.raises(OptionError, match="--trust-remote-code"):
        reap_hub.prune("src", "again", reap_hub.Report.from_json(json.dumps(stored)).recipe)
    assert not Path("RAN").exists()
