import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        if torch.version.cuda:
            pytest.skip("torch is a CUDA build and sees no GPU; the stand-in needs a CPU build")
        pytest.skip("torch is a CPU build; 'make test' runs this on the stand-in GPU afterwards")
