import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reap_hub.publishing.branch import PendingFile
from reap_hub.publishing.uploads import UploadQueue
from reap_hub.retry import Stopped


def test_closing_wakes_a_waiting_writer(tmp_path):
    def shard(name, size):
        (tmp_path / name).touch()
        return PendingFile(name, tmp_path / name, size, "")

    flowing = threading.Event()
    queue = UploadQueue(lambda _: flowing.wait(10))
    queue.put([shard(name, 200) for name in "abc"])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(queue.wait_for_room, ())
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        queue.close()
        with pytest.raises(Stopped):
            waiting.result(2)
    flowing.set()
