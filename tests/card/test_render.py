import io
import json
import os
import re
import shlex
import subprocess
import sys
import warnings
from html.parser import HTMLParser
from pathlib import Path
from typing import get_args

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image, ImageColor

from reap_hub.card import chart
from reap_hub.card.alternatives import CRITERIA
from reap_hub.card.render import (
    _values,
    draft_card,
    render_card,
    render_template,
    review_description,
)
from reap_hub.card.sandbox import BUILT_IN
from reap_hub.errors import OptionError
from reap_hub.recipe import Criterion, Recipe
from reap_hub.report.data import DataUse
from reap_hub.report.report import EngineLimit, Report, Sibling
from tests import zoo
from tests.card.reports import evaluation, generation, layer, quality, report, source, task

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
AWKWARD = [
    "a|b \\| c\\",
    "<b>bold</b> &amp; <!--",
    "*x* _y_ __z__ ~~w~~ `v` ```",
    "[a](b) ![c](d) $$e$$",
    '# {{ 7 * 7 }} it\'s "$(id)"',
    "- item",
    "1. item",
    "한국어 中文",
]


def card(report, template=None):
    return render_card(report, template)["README.md"].decode()


def body(readme):
    return readme.split("\n---\n", 1)[1]


def snippets(readme, language):
    return [token.content for token in PARSER.parse(body(readme)) if token.info == language]


class Page(HTMLParser):
    """The tags and the text that a reader's browser gets."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(PARSER.render(markdown))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_first_screen_has_the_size_the_cost_and_what_perplexity_hides():
    tasks = (task("easy", pruned=0.79), task("sums", pruned=0.2), task("ppl", "perplexity", 9, 1))
    first = card(report(tasks=tasks, generation=generation())).split("\n## ")[0]
    for expected in (
        "**25% of its experts removed**",
        "6.00 GB in place of 8.00 GB",
        "The worst source is korean, at +12.0%",
        "| Perplexity | 100.00 | 104.00 | +4.0% |",
        "+3.0% to +5.0%",
        "sums (acc): 20.0%, against the original's 80.0%",
        "It looped in 1 of 1",
    ):
        assert expected in first


def test_the_card_owns_up_to_every_limit():
    readme = card(
        report(
            source=source(towers=("visual",), metadata={}),
            evaluation=None,
            calibration=(DataUse(name="sample", rows=4, tokens=20_000, skipped_rows=2, demo=True),),
            layers=(layer(), layer("mtp.0", mtp=True, statistics=()), layer("mtp.1", mtp=True)),
            notes=("Kept 3, to fill the groups.",),
            omitted_files=("original/weights.pth",),
            engine_limits=(
                EngineLimit(engine="SGLang", rule="needs an even count", nearest=(2, 4)),
            ),
            generation=generation(original=None, not_measured={"original": "it is too large"}),
        )
    )
    for expected in (
        "demo-sized calibration:** 20,000 tokens",
        "no verdict",
        "4 (+2 empty) | 20,000",
        "4 of the 8 experts saw fewer than 32 calibration tokens, and 2 of those saw none",
        "copied unchanged: visual",
        "mtp.0 were pruned to the same count, ranked by their weights alone",
        "mtp.1 were pruned to the same count, scored on the calibration text",
        "Kept 3, to fill the groups.",
        "`original/weights.pth`",
        "SGLang will refuse 3 experts (needs an even count). Nearest counts that work: 2, 4.",
        "| Peak memory | not measured | 1.00 GB |  |",
        "The original model was not measured: it is too large.",
        "- Accuracy on any standard task.",
        "states no licence",
    ):
        assert expected in readme


def test_the_card_names_the_criterion_and_shows_the_alternatives():
    half = report().pruned.model_copy(update={"experts": 2, "bytes": 4 * 10**9})
    other = report(
        recipe=Recipe(source="a/b", criterion="energy", balance=True, compare=True),
        layers=(layer(protected=(2,)),),
        comparison={"random": evaluation(50, code=70)},
        siblings=(Sibling(target="me/half", size=half, evaluation=evaluation(30, code=40)),),
    )
    readme = card(other)
    for expected in (
        "removed** by the energy criterion.",
        "Each source had an equal say",
        "low scores: 2 in model.layers.0.",
        "| energy (this model) | 104.00 | +4.0% | +12.0% |",
        "| random | 150.00 | +50.0% | +70.0% |",
        "| [me/half](https://huggingface.co/me/half) | 2 | 4.00 GB | 130.00 | +30.0% |",
    ):
        assert expected in readme
    assert "REAP score" not in readme and "by REAP" not in review_description(other, True)
    assert "## Other" not in card(report())
    assert set(CRITERIA) == set(get_args(Criterion))


def named(name):
    """A report that has `name` wherever a user's text can go."""
    return report(
        recipe=Recipe(source=f"./{name}", calibration=[name], row_template=f"{name}\n{name}"),
        source=source(name=name, commit=None, towers=(name,), metadata={"license": name}),
        target=name.replace("/", ""),
        on_hub=False,
        calibration=(DataUse(name=name, rows=1, tokens=1),),
        evaluation=evaluation(4, **{name: 12, "other": 1}),
        layers=(layer(name),),
        notes=(name,),
        omitted_files=(name,),
        tasks=(task(name),),
        generation=generation(f"{name}\n\n{name}", prompts=(name,)),
    )


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text(name, tmp_path):
    readme = card(named(name))
    # The plain name is not ASCII either, if the awkward one is not: both get a chart caption.
    plain = named("plain" if name.isascii() else "é")
    page = Page(body(readme))
    assert page.tags == Page(body(card(plain))).tags
    assert page.texts.count(name) == Page(body(card(plain))).texts.count(plain.source.name) + (
        -1 if "/" in name else 0  # The title lacks the slash.
    )
    assert Page(review_description(named(name), True)).tags == (
        Page(review_description(plain, True)).tags
    )
    assert ModelCard(readme).data.license == name

    recorder = tmp_path / "reap-hub"
    recorder.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    recorder.chmod(0o755)
    serve, reproduce = snippets(readme, "bash")
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    words = json.loads(subprocess.check_output(["sh", "-c", reproduce], env=environment))
    assert words[:2] == ["prune", f"./{name}"]
    assert {f"--calibration={name}", f"--row-template={name}\n{name}"} < set(words)
    location = f"./{named(name).target}"
    assert shlex.split(serve) == ["vllm", "serve", location]
    (python,) = snippets(readme, "python")
    scope = {}
    exec(next(line for line in python.splitlines() if line.startswith("model_id")), scope)
    assert scope["model_id"] == location


@pytest.mark.parametrize(("chat", "size"), [(False, 10**9), (True, 10**9), (True, 10**11)])
def test_the_usage_snippet_runs_from_beside_the_folder(tmp_path, monkeypatch, chat, size):
    folder = zoo.build("mixtral", tmp_path / "my model")
    if chat:
        (folder / "chat_template.jinja").write_text("<s>{{ messages[0].content }}:")
    local = report(
        target=folder.name,
        on_hub=False,
        source=source(has_chat_template=chat),
        pruned=report().pruned.model_copy(update={"bytes": size}),
    )
    (snippet,) = snippets(card(local), "python")
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(snippet, scope)
    prompt = scope["inputs"]["input_ids"][0]
    assert scope["tokenizer"].decode(prompt).startswith("<s>") == chat
    assert scope["output"].shape[1] > len(prompt)


def test_the_hub_client_reads_the_metadata():
    data = ModelCard(card(report(tasks=(task(),)))).data
    assert (data.license, data.base_model, data.datasets) == (
        "mit",
        "lab/Tiny-30B-A3B",
        ["lab/text"],
    )
    assert data.to_dict()["extra_gated_prompt"] == "Agree?\n---\nYes."
    results = {(r.dataset_name, r.metric_type): r.metric_value for r in data.eval_results}
    assert (results["korean", "perplexity"], results["arc_easy", "acc"]) == (112, 0.6)
    assert ModelCard(card(report(source=source(commit=None)))).data.base_model is None


@pytest.mark.parametrize("perplexity", [float("inf"), float("nan"), 1e30, 50.0])
def test_extreme_results_render_and_survive_the_report_file(perplexity):
    odd = quality("odd", 1).model_copy(
        update={"pruned_perplexity": perplexity, "increase_interval": None}
    )
    result = report(evaluation=evaluation(1).model_copy(update={"overall": odd, "sources": (odd,)}))
    files = render_card(result)
    assert files == render_card(Report.from_json(result.to_json()))
    assert (b"**Quality is preserved" in files["README.md"]) == (perplexity == 50)
    json.dumps(ModelCard(files["README.md"].decode()).data.to_dict(), allow_nan=False)


def test_the_chart_marks_the_removed_expert_and_labels_any_script():
    korean = report(evaluation=evaluation(4, **{"한국어": 9, "code": 1}))
    with warnings.catch_warnings(action="error"):
        files = render_card(korean)
    assert "Source 1 is 한국어." in files["README.md"].decode()
    picture = Image.open(io.BytesIO(files["reap_scores.png"]))
    y = picture.height - chart.MARGIN - 30 - 18
    cells = [picture.getpixel((200 + expert * 360, y)) for expert in range(4)]
    assert cells[1] == ImageColor.getrgb(chart.REMOVED)
    assert sum(cells[0]) < sum(cells[3]) < sum(cells[2])  # Scores 3, 2 and 1: darker is higher.


def test_the_review_is_marked_when_it_failed():
    assert review_description(report(), passed=False).startswith("**FAILED")
    passed = review_description(report(), passed=True)
    assert "FAILED" not in passed
    assert "| Perplexity, korean | 100.00 | 112.00 | +12.0% (+11.0% to +13.0%) |" in passed


def unfinished(**fields):
    return report(layers=(), evaluation=None, **fields)


def test_the_draft_has_the_terms_and_no_results():
    draft = ModelCard(draft_card(unfinished()).decode())
    assert draft.data.to_dict()["extra_gated_prompt"] == "Agree?\n---\nYes."
    assert draft.data.eval_results is None
    assert "Not finished" in draft.text


def test_a_template_extends_the_card_block_by_block(tmp_path):
    template = tmp_path / "mine.jinja"
    text = (
        '{% extends "card.md.jinja" %}\n{% set team = "a_b*" %}\n'
        "{% macro rise(q) %}*{{ q.increase | percent }}*{% endmacro %}\n"
        "{% block usage %}{% endblock %}\n"
        "{% block title %}{{ super() }}By {{ team }}, 팀.\n\n{% endblock %}\n"
        "{% block extra %}{% for q in report.evaluation.sources %}"
        "{{ loop.index }}:{{ rise(q) }} {% endfor %}"
        "{% if metadata.language is defined %}{{ metadata.language }}{% endif %}{% endblock %}"
    )
    template.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert draft_card(unfinished(), template) == draft_card(unfinished())
    readme = card(report(), template)
    assert "# Tiny-REAP\n\nBy a_b\\*, 팀.\n\n" in readme
    assert readme.endswith("1:*+2.0%* 2:*+12.0%*\n")
    assert "vllm serve" not in readme and "## Limits" in readme


LATER = "{%% if report.tasks %%}%s{%% endif %%}"  # `reap-hub card` can add tasks.


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ok\n{% if %}", "line 2"),
        (LATER % "{{ verdcit }}", "'verdcit' is undefined"),
        (LATER % "{{ report.evaluation.overall.kl }}", "attribute 'kl'"),
        (LATER % "{{ report['tasks'][0].score }}", "attribute 'score'"),
        (LATER % "{% for t in report.tasks %}{{ t.scor }}{% endfor %}", "attribute 'scor'"),
        (LATER % "{% for t in report.tasks %}{% endfor %}{{ t }}", "'t' is undefined"),
        (LATER % "{% set r = report.generation.pruned %}{{ r.speed }}", "attribute 'speed'"),
        (LATER % "{{ name | shout }}", "'shout'"),
        (LATER % "{% include '../pyproject.toml' %}", "pyproject.toml"),
        ("{% extends 'card.md.jinja' %}{% block useage %}{% endblock %}", "block 'useage'"),
        ("{% extends 'card.md.jinja' %}{% block extra %}{{ nmae }}{% endblock %}", "'nmae'"),
        ("{{ report.generation.hardware }}", "hardware"),  # This recipe has no --benchmark.
        ("{{ metadata.licence }}", "licence"),
        ("{{ (name | string).__class__ }}", "unsafe"),
        (None, "No such file"),
    ],
)
def test_a_faulty_template_fails_before_there_are_results(tmp_path, text, message):
    template = tmp_path / "mine.jinja"
    if text:
        template.write_text(text)
    with pytest.raises(OptionError, match=message):
        draft_card(unfinished(), template)


def test_a_copy_of_the_built_in_template_is_accepted(tmp_path):
    copy = tmp_path / "copy.jinja"
    copy.write_bytes((BUILT_IN / "card.md.jinja").read_bytes())
    draft_card(unfinished(recipe=Recipe(source="a/b", no_eval=True)), copy)
    assert card(report(), copy) == card(report())


def test_any_model_can_use_the_renderer(tmp_path):
    (tmp_path / "t.jinja").write_text("# {{ template }} ({{ metadata.language }})")
    readme = render_template(tmp_path / "t.jinja", {"language": "no"}, template="<x>").decode()
    assert yaml.safe_load(readme.split("---")[1]) == {"language": "no"}
    assert readme.endswith("\n\n# \\<x\\> (no)\n")


def test_the_card_needs_no_heavy_library():
    code = "import sys, reap_hub.card.render;print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_manual_has_a_working_template_and_names_every_block_and_value(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/card.md").read_text(encoding="utf-8")
    template = tmp_path / "example.jinja"
    template.write_text(next(t.content for t in PARSER.parse(manual) if t.info == "jinja"))
    draft_card(unfinished(), template)
    assert "- korean: +12.0%" in card(report(), template)
    blocks = re.findall(r"{% block (\w+)", (BUILT_IN / "card.md.jinja").read_text(encoding="utf-8"))
    assert {*blocks, *_values(report())} <= set(re.findall(r"`(\w+)", manual))
