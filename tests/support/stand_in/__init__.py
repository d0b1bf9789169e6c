"""Stand-ins for NVIDIA's libraries, on which the code that only a GPU reaches runs with none.

The real `nvidia-ml-py` and JAX's own CUDA plugin load them. JAX compiles with the real XLA:GPU
compiler, allocates and launches, but kernels compute nothing. So a test can see that code runs,
what it allocates and what it calls. A loss or a time from here means nothing.

One library holds the driver, the runtime, cuBLAS, cuDNN, NCCL and CUPTI. A function that the C
files lack is generated, logs "stub" and succeeds. If a new JAX reads garbage from one, that word
in the log of calls (FAKE_LOG) shows which.
"""

import mmap
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent
_DRIVER_PARTS = ("calls", "devices", "kernels", "libraries", "memory", "nccl", "streams")
_ALIASES = ("cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cudnn.so.9", "nccl.so.2")
_ALIASES += ("cupti.so.12",)
_HEADERS = ("cuda_runtime", "cuda_nvcc", "cuda_cccl", "cudnn")
_FUNCTION = re.compile(rb"\0((?:cu|cuda|__cuda|cublas|cudnn|nccl|cupti)[A-Z]\w*)(?=\0)")


def _link(library, *words):
    compiler = ["cc"] if shutil.which("cc") else [sys.executable, "-m", "ziglang", "cc"]
    subprocess.run([*compiler, "-shared", "-fPIC", "-o", library, *words], check=True)


def build_nvml(folder, *options):
    _link(folder / "libnvidia-ml.so.1", SOURCES / "nvml.c", *options)


def _package(name):
    return Path(next(iter(find_spec(name).submodule_search_locations)))


def _stubs():
    """For every function of NVIDIA's that the plugin names."""
    plugin = _package("jax_plugins") / "xla_cuda12/xla_cuda_plugin.so"
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        names = {name.decode() for name in _FUNCTION.findall(content)}
    lines = ["void log_call(const char *, const char *, ...);"]
    for name in sorted(names):
        body = 'log_call(__func__, " stub"); return 0;'
        lines.append(f"__attribute__((weak)) int {name}(void) {{ {body} }}")
    return "\n".join(lines)


def build_driver(folder):
    """With NVML, since XLA asks it too. Python must have `folder` on its path."""
    driver, stubs, empty = folder / "libcuda.so.1", folder / "stubs.c", folder / "empty.c"
    stubs.write_text(_stubs())
    empty.touch()
    headers = [f"-I{_package('nvidia') / name / 'include'}" for name in _HEADERS]
    parts = [SOURCES / f"{name}.c" for name in _DRIVER_PARTS]
    _link(driver, f"-Wl,-Bsymbolic,-soname,{driver.name}", *headers, *parts, stubs)
    for name in _ALIASES:
        _link(folder / f"lib{name}", empty, f"-Wl,--no-as-needed,-soname,lib{name}", driver)
    build_nvml(folder)
    shutil.copy(SOURCES / "sitecustomize.py", folder)


def environ(folder, *gpus, **more):
    """For a process that is to find these GPUs. `more` sets the C files' FAKE_ variables."""
    return {
        "LD_LIBRARY_PATH": str(folder),
        "FAKE_GPUS": ";".join(gpus),
        "JAXRIG_PLATFORM": "",
        **{f"FAKE_{name.upper()}": str(value) for name, value in more.items()},
    }


def calls(folder, rank):
    """What a rank has called, where FAKE_LOG was `folder`: for each call, its name and details."""
    files = sorted(folder.glob(f"rank-{rank}.*.calls"))
    return [line.split() for file in files for line in file.read_text().splitlines()]
