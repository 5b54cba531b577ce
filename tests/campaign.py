"""Push to the loopback Hub under kills and faults, and check main after every attempt.

    python -m tests.campaign --runs 200

The seed fixes each run's faults and the moments of its kills, as shares of a clean run's time.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.loopback import WRITE_TOKEN, FakeHub
from tests.loopback.child import sitecustomize
from tests.loopback.server import FAULT_KINDS

PLACES = (
    "/cdn/",
    "/resolve/",
    "/commit/",
    "/preupload/",
    "PUT /lfs/",
    "/batch",
    "/branch/",
    "/api/",
)
MAX_ATTEMPTS = 8
FINISHED_ALREADY = 6


def push(target, options, started):
    """One attempt, in a process of its own."""
    from reap_hub import cli
    from reap_hub.evaluation import answers
    from reap_hub.pipeline import snapshots

    answers.MAX_TOKENS = 130
    time.sleep = sitecustomize.sleep
    snapshots.MIN_SECONDS, snapshots.SAVE_FACTOR = 0, 2
    sys.stdout = sys.stderr = Path(os.environ["HF_HOME"], "log").open("w", buffering=1)  # noqa: SIM115
    started.set()
    sys.exit(cli.run(["push", "acme/moe", target, *options]))


class Campaign:
    def __init__(self, hub, root):
        from tests import zoo

        self.hub, self.root, self.counts = hub, root, Counter()
        self.old = zoo.build("qwen3_moe", root / "old")
        hub.seed("acme/moe", zoo.build("mixtral", root / "source"))
        self.processes = multiprocessing.get_context("forkserver")
        modules = ["reap_hub.commands.prune", "transformers.models.mixtral.modeling_mixtral"]
        self.processes.set_forkserver_preload(
            [*modules, "transformers.models.auto.tokenization_auto"]
        )
        assert self.attempt("me/clean", [])[0] == 0, self.log()
        self.seconds = self.attempt("me/timed", [])[1]
        self.expected = self.model("me/clean")

    def log(self):
        return (self.root / "home/log").read_text()

    def attempt(self, target, options, stop=None, after=120):
        options = [*options, "--calibration=sample:12", "--max-length=48", "--max-shard-size=700KB"]
        options += ["--eval-samples=4", "--skip-gate", f"--work-dir={self.root / 'work'}"]
        started = self.processes.Event()
        process = self.processes.Process(target=push, args=(target, options, started))
        process.start()
        assert started.wait(120)
        start = time.monotonic()
        process.join(after)
        if process.is_alive():
            assert stop, f"{target} hangs:\n{self.log()}"
            os.kill(process.pid, stop)
            self.counts[stop.name] += 1
            process.join(60)
            assert not process.is_alive(), f"{target} hangs after {stop.name}"
        return process.exitcode, time.monotonic() - start

    def model(self, target):
        """Main's files, but for what names the target."""
        files = self.hub.files(target) if target in self.hub.repos else {}
        files.pop(".gitattributes", None)
        if "reap_report.json" in files:
            files["reap_report.json"] = json.loads(files["reap_report.json"]) | {"target": None}
            files["README.md"] = files["README.md"].count(b"\n")
        return files

    def run(self, seed):
        generator, target, options = random.Random(seed), f"me/run-{seed}", ["--public"]
        if generator.random() < 0.3:
            self.hub.seed(target, self.old)
            options.append("--overwrite")
        before = self.model(target)
        for attempt in range(MAX_ATTEMPTS):
            self.hub.faults.clear()
            self.hub.log.clear()
            for _ in range(generator.randrange(4)):
                kind, place = generator.choice(FAULT_KINDS), generator.choice(PLACES)
                self.hub.fail(kind, place, generator.randint(1, 3))
            stop = generator.choice([signal.SIGKILL] * 3 + [signal.SIGINT])
            after = generator.uniform(0.05, 1.1) * self.seconds
            killing = attempt == 0 or (attempt < 4 and generator.random() < 0.5)
            code, _ = self.attempt(target, options, *((stop, after) if killing else ()))
            self.counts["faults"] += sum(bool(call.fault) for call in self.hub.log)
            main = self.model(target)
            assert main in (before, self.expected), f"{target} has a wrong model on main"
            if main != self.expected and not before and target in self.hub.repos:
                assert self.hub.repos[target].private, f"{target} is public too early"
            # A kill after the last clean-up leaves a whole model, which needs --overwrite.
            if code == 0 or (code == FINISHED_ALREADY and main == self.expected):
                break
            assert killing, f"{target} failed with {code}:\n{self.log()}"
            if generator.random() < 0.25:
                shutil.rmtree(self.root / "work", ignore_errors=True)
                self.hub.collect_garbage()
                self.counts["new machines"] += 1
        repo = self.hub.repos[target]
        assert main == self.expected and not repo.private and len(repo.refs) == 1, self.log()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, FakeHub(Path(folder, "hub")) as hub:
        Path(folder, "home").mkdir()
        os.environ.update(
            {sitecustomize.GUARD_VARIABLE: "1"},
            HF_ENDPOINT=hub.url,
            HF_TOKEN=WRITE_TOKEN,
            HF_HOME=str(Path(folder, "home")),
            HF_HUB_DISABLE_XET="1",
            HF_HUB_DISABLE_PROGRESS_BARS="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            OMP_NUM_THREADS="1",
            REAP_HUB_RETRY_SECONDS="2",
            TMPDIR=folder,
        )
        campaign = Campaign(hub, Path(folder))
        for seed in range(args.first_seed, args.first_seed + args.runs):
            campaign.run(seed)
    print(f"{args.runs} runs, each with the right model on main: {dict(campaign.counts)}")


if __name__ == "__main__":
    main()
