"""However a run ends, it leaves one message and nothing behind."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import reap_hub
from reap_hub.errors import ResourceError

ODD = os.fsdecode(b"caf\xe9")


def start(*words, **options):
    Path("tmp").mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, "-m", "reap_hub", *words, "--no-eval", "--work-dir=work"],
        env=os.environ | {"TMPDIR": str(Path("tmp").absolute()), "PYTHONIOENCODING": "utf-8"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def start_benchmarking_the_original(hub):
    hub.seed("acme/moe", "src")
    job = start("prune", "acme/moe", "out", "--calibration=c.jsonl", "--benchmark")
    while not (list(Path("work").rglob("tokenizer.json")) and psutil.Process(job.pid).children()):
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.02)
    return job, psutil.Process(job.pid).children()


def test_sigterm_ends_children_and_removes_temporary_files(hub):
    job, children = start_benchmarking_the_original(hub)
    job.terminate()
    assert "Interrupted" in job.communicate(timeout=60)[0] and job.returncode == 130
    assert not any(child.is_running() for child in children)
    left = [path for folder in ("work", "tmp") for path in Path(folder).rglob("*")]
    assert [path for path in left if "torchinductor" not in path.name] == []


def test_a_rerun_removes_the_download_of_a_killed_benchmark(hub, run):
    job, children = start_benchmarking_the_original(hub)
    for process in (job, *children):
        process.kill()
    job.communicate()
    assert list(Path("work").rglob("*.safetensors"))
    run("prune", "acme/moe", "out", "--work-dir=work")
    assert list(Path("work").iterdir()) == []


def test_sigterm_interrupts_a_call_and_its_handler_is_restored(texts):
    def progress(step):
        if step.name == "model.layers.1":
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        reap_hub.prune("src", "out", reap_hub.Recipe(**texts), progress=progress)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("limit", [1000, 1_000_000])
def test_a_file_size_limit_gives_one_message(limit):
    def restrict():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    job = start("prune", "src", "out", "--calibration=c.jsonl", preexec_fn=restrict)
    printed = job.communicate(timeout=120)[0]
    assert job.returncode == 5 and "ulimit" in printed and "Traceback" not in printed, printed


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EMFILE, errno.EIO])
def test_any_refusal_of_the_system_is_a_resource_error(number, run, monkeypatch):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    assert os.strerror(number) in run("prune", "src", "out", exits=5)
    with pytest.raises(ResourceError):
        reap_hub.plan("src")


def test_names_that_are_not_utf8(write):
    write(f"src/{ODD}.txt")
    Path("src").rename(f"{ODD}-src")
    shutil.copy("c.jsonl", f"{ODD}.jsonl")
    job = start("prune", f"{ODD}-src", ODD, f"--calibration={ODD}.jsonl", f"--outputs={ODD}-ci")
    printed = job.communicate(timeout=120)[0]
    assert job.returncode == 0, printed
    report = reap_hub.verify(ODD, source=f"{ODD}-src")
    names = (report.target, report.source.name, report.calibration[0].name)
    assert names == (r"caf\xe9", r"caf\xe9-src", r"caf\xe9.jsonl")


@pytest.mark.parametrize("option", ["--include=*.txt", f"--row-template={{{{ text }}}}{ODD}"])
def test_what_cannot_be_recorded_is_refused_before_the_pass(option, run, write, no_compute):
    write(f"src/{ODD}.txt")
    no_compute()
    assert "UTF-8" in run("prune", "src", "out", option, exits=2)
