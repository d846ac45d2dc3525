import os
import warnings

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # runs the GPU kernel on the CPU; Triton reads this when it is imported

# The decoding kernel asks for a product in float32, which torch offers only on a GPU.
_ATEN = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    _ATEN.impl("mm.dtype", lambda left, right, out_dtype: left.to(out_dtype) @ right.to(out_dtype), "CPU")

torch.set_num_threads(1)  # the models are tiny, and the test workers share the cores


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No test touches the user's cache or sees another's seed."""
    monkeypatch.setenv("LIT_RUBRIC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
