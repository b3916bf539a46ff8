import gc
import os
import sys

# Compiling the frameworks anew in each of a dozen processes would double the time of this folder.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    HF_HUB_DISABLE_TELEMETRY="1",
    JAX_NUM_CPU_DEVICES="2",
    JAX_PLATFORMS="cpu",
    OMP_NUM_THREADS="1",
)


def pytest_collection_finish():
    """Each run of the Trainer collects garbage, and would spend most of its time on the imports."""
    gc.freeze()
