import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from reap_hub.checkpoint.shards import ShardWriter, plan_shards
from reap_hub.checkpoint.tensors import TensorInfo
from reap_hub.errors import Stopped
from reap_hub.worker import BoundedWorker


def test_nothing_runs_after_a_failure():
    worker, gate, ran = BoundedWorker("test", 3), threading.Event(), []
    worker.submit(gate.wait)
    worker.submit(lambda: 1 / 0)
    last = worker.submit(lambda: ran.append(True))
    gate.set()
    for call in (last.result, worker.drain, lambda: worker.submit(lambda: ran.append(True))):
        with pytest.raises(ZeroDivisionError):
            call()
    assert not ran


def test_a_full_worker_holds_its_caller_back_until_it_is_closed():
    worker, gate = BoundedWorker("test", 1), threading.Event()
    worker.submit(lambda: gate.wait(10))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(worker.submit, print)
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        worker.close(0)
        with pytest.raises(Stopped):
            waiting.result(2)
    gate.set()


def test_a_shard_is_handed_over_while_the_next_is_written(tmp_path):
    shards = plan_shards({name: TensorInfo("U8", (4,)) for name in "abc"}, 4)
    begun, overlaps = {shard.name: threading.Event() for shard in shards}, []

    def reserve(name):
        begun[name].set()
        return tmp_path / name

    def finish(name, _):
        if name == shards[0].name:
            overlaps.extend([begun[shards[1].name].wait(10), begun[shards[2].name].wait(0.2)])

    worker = BoundedWorker("test", 1)
    ShardWriter(shards, reserve=reserve, finish=finish).write(
        dict.fromkeys("abc", torch.zeros(4, dtype=torch.uint8)), worker
    )
    worker.drain()
    assert overlaps == [True, False], "the writer is one shard ahead, and no more"
