"""Runs the workflows' own `run:` steps, as a runner would, against the loopback Hub."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import zoo
from tests.loopback import WRITE_TOKEN

WORKFLOWS = Path(__file__).parents[1] / ".github" / "workflows"
SHELLS = {
    "bash": ["bash", "--noprofile", "--norc", "-eo", "pipefail"],
    "python": [sys.executable],
}
HOSTILE = """it's "$(touch ran)" `touch ran`; touch ran * $HOME"""
TARGET = "acme/pruned"
QUICK = "--calibration sample --max-length 64 --samples 16 --eval-samples 2 --skip-gate"


def load(name):
    return yaml.safe_load((WORKFLOWS / f"{name}.yml").read_text())


class Job:
    def __init__(self, name, folder, **inputs):
        workflow = load(name)
        self.job = workflow["jobs"][name]
        self.checkout, self.temp = folder / "checkout", folder / f"temp-{name}"
        for path in (self.checkout, self.temp):
            path.mkdir(exist_ok=True)
        declared = workflow[True]["workflow_call"]["inputs"]  # YAML reads `on` as true.
        values = {key: spec.get("default", "") for key, spec in declared.items()}
        values |= {key.replace("_", "-"): value for key, value in inputs.items()}
        self.context = {
            f"inputs.{key}": str(value).lower() if isinstance(value, bool) else value
            for key, value in values.items()
        }
        self.context["secrets.HF_TOKEN"] = WRITE_TOKEN
        self.context["vars.REAP_HUB_WORK_DIR"] = str(folder / "work")
        self.path = [str(Path(sys.executable).parent), os.environ["PATH"]]

    def run(self, step_id):
        [step] = [step for step in self.job["steps"] if step.get("id") == step_id]
        script = self.temp / "script"
        script.write_text(step["run"])
        env = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
        for name, value in (self.job.get("env", {}) | step.get("env", {})).items():
            env[name] = re.sub(r"\$\{\{ (.+?) }}", lambda match: self.context[match[1]], value)
        env |= {
            "PATH": os.pathsep.join(self.path),
            "CUDA_VISIBLE_DEVICES": "",
            "RUNNER_TEMP": str(self.temp),
            "GITHUB_OUTPUT": str(self.temp / "output"),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary"),
        }
        command = [*SHELLS[step.get("shell", "bash")], script]
        result = subprocess.run(command, env=env, cwd=self.checkout, capture_output=True, text=True)
        assert not (self.checkout / "ran").exists()
        assert WRITE_TOKEN not in result.stdout + result.stderr
        return result

    def succeed(self, *step_ids):
        for step_id in step_ids:
            result = self.run(step_id)
            assert result.returncode == 0, result.stderr

    def outputs(self):
        return dict(line.split("=", 1) for line in (self.temp / "output").read_text().splitlines())

    def arguments(self, step_id):
        """What the step passes to the command."""
        echo = self.temp / "reap-hub"
        echo.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
        echo.chmod(0o755)
        self.path.insert(0, str(self.temp))
        return self.run(step_id).stdout.split("\0")[:-1]


@pytest.mark.parametrize("name", ["prune", "publish"])
def test_the_security_rules_hold(name):
    workflow = load(name)
    triggers = workflow[True]
    assert set(triggers) == {"workflow_dispatch", "workflow_call"}
    assert triggers["workflow_dispatch"]["inputs"] == triggers["workflow_call"]["inputs"]
    assert workflow["permissions"] == {}
    for step in workflow["jobs"][name]["steps"]:
        assert "${{" not in step.get("run", "")
        if "uses" in step:
            assert re.fullmatch(r"actions/[\w-]+@[0-9a-f]{40}", step["uses"])
        if "checkout" in step.get("uses", ""):
            assert step["with"]["persist-credentials"] is False


def test_inputs_arrive_as_text(tmp_path):
    options = f"--row-template {shlex.quote(HOSTILE)} --seed '$(touch ran)' `touch"
    job = Job("prune", tmp_path, source=HOSTILE, target=f"--{HOSTILE}", options=options)
    job.succeed("options")
    words = ["--row-template", HOSTILE, "--seed", "$(touch ran)", "`touch", "--", HOSTILE]
    assert job.arguments("plan") == ["plan", *words]
    assert job.arguments("push")[-8:] == [*words, f"--{HOSTILE}"]
    job = Job("publish", tmp_path, target=HOSTILE, pull_request=HOSTILE, commit=HOSTILE)
    expected = ["publish", f"--pr={HOSTILE}", f"--commit={HOSTILE}", "--", HOSTILE]
    assert job.arguments("publish") == expected
    assert "--skip-gate" in Job("publish", tmp_path, target="a", skip_gate=True).arguments(
        "publish"
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"options": "--ratio '0.5"}, "No closing quotation"),
        ({"options": "--trust-remote-code"}, "set trust-remote-code"),
        ({"recipe": "trusting.yaml"}, "set trust-remote-code"),
        ({"options": "--config=trusting.yaml"}, "sets --config itself"),
        ({"recipe": "missing.yaml"}, "Cannot read the recipe"),
    ],
)
def test_bad_options_stop_the_job(tmp_path, inputs, message):
    job = Job("prune", tmp_path, target=TARGET, **inputs)
    (job.checkout / "trusting.yaml").write_text("trust-remote-code: true")
    result = job.run("options")
    assert result.returncode == 1 and message in result.stderr


def test_a_runner_without_a_gpu_stops_the_job(tmp_path):
    result = Job("prune", tmp_path, target=TARGET).run("gpu")
    assert result.returncode == 1 and "no GPU" in result.stderr


def test_prune_then_publish(hub, tmp_path):
    zoo.build("mixtral", tmp_path / "source")
    hub.seed("acme/moe", tmp_path / "source")
    job = Job("prune", tmp_path, target=TARGET, recipe=f"{HOSTILE}.yaml", options=QUICK)
    (job.checkout / f"{HOSTILE}.yaml").write_text("source: acme/moe\nratio: 0.25\n")
    job.succeed("options", "plan", "push", "result")
    outputs, repo = job.outputs(), hub.repos[TARGET]
    assert outputs["url"] == f"{hub.url}/{TARGET}/discussions/1"
    assert (outputs["commit"], outputs["passed"]) == (repo.sha("refs/pr/1"), "false")
    reviewed = hub.files(TARGET, "refs/pr/1")
    summary = (job.temp / "summary").read_text()
    assert reviewed["README.md"].decode()[-200:] in summary and "base_model:" not in summary
    assert (job.temp / "outputs" / "reap_report.json").read_bytes() == reviewed["reap_report.json"]
    assert "config.json" not in hub.files(TARGET)

    inputs = {"target": TARGET, "pull_request": outputs["pull-request"], "public": True}
    assert Job("publish", tmp_path, commit=HOSTILE, **inputs).run("publish").returncode == 2
    inputs["commit"] = outputs["commit"]
    assert Job("publish", tmp_path, **inputs).run("publish").returncode == 8, "random weights"
    Job("publish", tmp_path, skip_gate=True, **inputs).succeed("publish")
    assert hub.files(TARGET) == reviewed and not repo.private


def test_a_failed_gate_still_gives_outputs_and_a_summary_that_fits(tmp_path):
    job = Job("prune", tmp_path, target=TARGET)
    job.succeed("result")
    assert not (job.temp / "output").exists()
    folder = job.temp / "outputs"
    folder.mkdir()
    result = '{"location": "link", "commit": "abc", "pull_request": 3, "passed": false}'
    (folder / "result.json").write_text(result)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Card\n" + "한" * 500_000)
    job.succeed("result")
    expected = {"url": "link", "commit": "abc", "pull-request": "3", "passed": "false"}
    assert job.outputs() == expected | {"artifact": "reap-acme--pruned"}
    summary = (job.temp / "summary").read_bytes()
    assert b"# Card" in summary and b"license" not in summary and len(summary) < 1 << 20
