"""The quality gate, on a model that pruning really ruins."""

import json

import pytest
import torch

import reap_hub
from reap_hub import Recipe, cli
from reap_hub.errors import QualityError
from tests import oracle, zoo

pytestmark = pytest.mark.checks_original
NO_LIMITS = {"max_perplexity_increase": 1e300, "max_kl": 1e300}


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A source with a sharp head, and the text that it writes itself and so predicts well."""
    source = zoo.build("mixtral", tmp_path_factory.mktemp("fragile") / "source")
    weights = oracle.tensors(source)
    printable = zoo.byte_tokenizer()("".join(map(chr, range(33, 127)))).input_ids
    head = torch.zeros_like(weights["lm_head.weight"])
    head[printable] = 30 * weights["lm_head.weight"][printable]
    louder = {name: 10 * tensor for name, tensor in weights.items() if ".w2." in name}
    oracle.save(source, weights | louder | {"lm_head.weight": head})
    starts = torch.tensor(printable[:4])[:, None]
    rows = oracle.load(source).generate(starts, do_sample=False, max_new_tokens=30)
    lines = [json.dumps({"text": zoo.byte_tokenizer().decode(row)}) + "\n" for row in rows]
    (data := source.with_name("own.jsonl")).write_text("".join(lines))
    return source, data


@pytest.fixture
def recipe(hub, fragile, texts):
    hub.seed("acme/moe", fragile[0])
    return Recipe(keep=4, calibration=texts["calibration"], eval_data=fragile[1])


@pytest.mark.parametrize("remedy", [NO_LIMITS, {"skip_gate": True}])
def test_the_gate_holds_back_until_it_is_lifted(remedy, hub, recipe, monkeypatch):
    recipe = recipe.replace(public=True)
    with pytest.raises(QualityError, match=r"rose by .* on own.jsonl.*--skip-gate") as held:
        reap_hub.push("acme/moe", "me/small", recipe)
    assert list(hub.files("me/small")) == [".gitattributes"] and hub.repos["me/small"].private
    monkeypatch.setattr("reap_hub.streaming.runner.PausedForward", None)
    hub.log.clear()
    result = reap_hub.push("acme/moe", "me/small", recipe.replace(**remedy))
    assert result.report == held.value.result.report
    assert result.passed == ("skip_gate" not in remedy)
    assert b"significantly degraded" in hub.files("me/small")["README.md"]
    assert hub.received("/lfs/me/") == 0 and not hub.repos["me/small"].private
    reap_hub.verify("me/small")


def test_prune_keeps_a_folder_that_fails_the_gate(recipe, fragile, tmp_path):
    result = reap_hub.prune("acme/moe", tmp_path / "out", recipe)
    models = [oracle.load(folder) for folder in (fragile[0], tmp_path / "out")]
    stock = oracle.quality(*models, oracle.token_rows(*fragile))
    assert stock["pruned_perplexity"] > 2 * stock["original_perplexity"]
    assert result.passed is False


def test_publish_refuses_a_pull_request_that_failed(hub, recipe):
    with pytest.raises(QualityError, match="marked as failed") as held:
        reap_hub.push("acme/moe", "me/small", recipe.replace(review=True))
    result, (pull,) = held.value.result, hub.repos["me/small"].pulls
    assert "Failed" in pull["title"]
    reap_hub.verify("me/small", revision="refs/pr/1")
    pull["title"] = "Looks fine"
    words = ["publish", "me/small", "--pr=1", f"--commit={result.commit}"]
    assert cli.run(words) == 8
    assert list(hub.files("me/small")) == [".gitattributes"]
    assert cli.run([*words, "--skip-gate"]) == 0
    assert hub.files("me/small")["README.md"] == result.card["README.md"]


def test_publish_follows_the_last_runs_limit(hub, recipe):
    recipe = recipe.replace(review=True, skip_gate=True)
    for limits, code in (((1e300, 100), 8), ((1e300,), 0)):
        for limit in limits:
            changed = recipe.replace(max_perplexity_increase=limit, max_kl=1e300)
            commit = reap_hub.push("acme/moe", "me/small", changed).commit
        assert cli.run(["publish", "me/small", "--pr=1", f"--commit={commit}"]) == code


def test_a_pull_request_without_a_mark_is_judged_by_its_title(hub, recipe):
    result = reap_hub.push("acme/moe", "me/small", recipe.replace(review=True, skip_gate=True))
    repo = hub.repos["me/small"]
    repo.pulls[0]["comments"] = []
    commit = repo.commits[result.commit]
    commit["message"] = commit["message"].replace("Reap-Gate: failed\n", "")
    with pytest.raises(QualityError, match="--skip-gate"):
        reap_hub.publish_reviewed("me/small", pull_request=1, commit=result.commit)


@pytest.mark.parametrize("factor", [0, 1e4], ids=["zeroed head", "beyond a float's range"])
def test_an_original_that_predicts_nothing_is_held_back(factor, hub, mixtral, texts, capsys):
    weights = oracle.tensors(mixtral)
    oracle.save(mixtral, weights | {"lm_head.weight": factor * weights["lm_head.weight"]})
    words = ["push", str(mixtral), "me/out", f"--calibration={texts['calibration']}", "--keep=2"]
    assert cli.run(words) == 8
    printed = "".join(capsys.readouterr())
    assert "no verdict" in printed and "preserved" not in printed
    assert ("not finite" in printed) == bool(factor), "no figure is clipped into looking equal"
    assert "config.json" not in hub.files("me/out")
    assert cli.run([*words, "--skip-gate"]) == 0
    assert b"no verdict" in hub.files("me/out")["README.md"]
