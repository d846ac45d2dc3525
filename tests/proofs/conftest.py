import os

import pytest
import torch

os.environ.pop("TRITON_INTERPRET", None)
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a worker process would not see the stand-ins for a GPU
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()
