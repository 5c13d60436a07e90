"""What a rank is spared as it starts and ends."""

import subprocess
import sys
from importlib.metadata import distributions

import pytest

COLLECTED = """
import gc, sys, types, weakref
from tp.process import gc_tuning

class Cycle:
    def __init__(self):
        self.own = self

gc_tuning.spare_imports()
early = weakref.ref(Cycle())
sys.modules.update({f"module_{number}": types.ModuleType("module") for number in range(100)})
gc.collect()
assert early() is None and gc.get_freeze_count() and gc.isenabled()

late = weakref.ref(held := Cycle())
gc.collect()
del held
gc.collect()
assert late() is None

left_open = open(sys.argv[1], "w")
left_open.write("last words")
gc_tuning.spare_exit()
"""
IMPORTED = """
import sys
from tp.process import gc_tuning

gc_tuning.spare_imports()
from tp.device import vllm

vllm.prepare_environment("cpu")
from transformers import AutoTokenizer
vllm._preload(["Qwen3ForCausalLM"])
assert "vllm.multimodal.audio" in sys.modules and not {"sklearn", "scipy.signal"} & sys.modules.keys()
import sklearn, scipy.signal
"""


def test_garbage_is_still_freed_and_files_are_still_flushed(tmp_path):
    subprocess.run([sys.executable, "-c", COLLECTED, tmp_path / "file"], check=True)
    assert (tmp_path / "file").read_text() == "last words"


@pytest.mark.skipif(not any(distributions(name="triton")), reason="needs Triton")
def test_a_rank_that_loaded_triton_ends_quietly():
    script = (
        "from tp.process import gc_tuning; gc_tuning.spare_imports(); import triton.language; gc_tuning.spare_exit()"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


@pytest.mark.slow
def test_the_engines_load_no_sklearn_and_a_user_still_can():
    subprocess.run([sys.executable, "-c", IMPORTED], check=True)
