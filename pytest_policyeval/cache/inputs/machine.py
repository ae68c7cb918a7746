"""What outside the project can change an episode: Python, the libraries, this package and the processor."""

import hashlib
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import torch

from pytest_policyeval.base.package import PACKAGE_FOLDER
from pytest_policyeval.base.project_code import LIBRARY_FOLDERS

from .files import Files, Signature, digest

# They choose kernels or renderers, and compiled code reads them where Python cannot see it.
_VARIABLES = (
    *("ATEN_", "CUBLAS_", "CUDNN_", "DNNL_", "GALLIUM_", "JAX_", "LD_PRELOAD", "LIBGL_", "MESA_", "MKL_", "MUJOCO_"),
    *("NPY_", "NVIDIA_TF32", "OMP_", "ONEDNN_", "OPENBLAS_", "ORT_", "PYOPENGL_", "TF_", "TORCH_", "XLA_"),
)
_CPU_FACTS = ("vendor_id", "cpu family", "model", "model name", "flags", "CPU implementer", "CPU part", "Features")


def machine(files: Files) -> str:
    own = {
        path.relative_to(PACKAGE_FOLDER).as_posix(): _source(str(path), files) for path in PACKAGE_FOLDER.rglob("*.py")
    }
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    python = (sys.version, platform.system(), platform.machine(), platform.libc_ver())
    return digest(own, python, list(_libraries(files)), _processor(), variables, _torch_settings())


def accelerator(device: str | None) -> str | None:
    """The kind of device, whichever of a machine's several it is."""
    if device is None or not device.startswith("cuda"):
        return device
    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"


def _source(path: str, files: Files) -> str:
    files.as_imported(path)
    return files.content(path)


def _libraries(files: Files) -> Iterator[str]:
    """All that are installed, because one that is merely present can change what another does."""
    for folder in dict.fromkeys(Path(entry) for entry in sys.path if Path(entry).name in LIBRARY_FOLDERS):
        for info in sorted(folder.glob("*-info")):
            record = info / "RECORD"
            if not record.is_file():
                yield info.name
            elif not _is_editable(info):
                yield info.name + _contents(record, files.as_imported(str(record)))


def _is_editable(info: Path) -> bool:
    """Its modules are keyed as the project's are, and its version may change with each commit."""
    try:
        return json.loads((info / "direct_url.json").read_bytes())["dir_info"]["editable"] is True
    except (OSError, ValueError, KeyError, TypeError):
        return False


@lru_cache(maxsize=4096)
def _contents(record: Path, _: Signature) -> str:
    """The hashes of its files, as `pip install .` changes those and not the version. Scripts name the environment."""
    lines = record.read_bytes().splitlines()
    kept = (line for line in lines if not (line.startswith(b"..") or b".pyc," in line or b".dist-info/" in line))
    return hashlib.sha256(b"\n".join(sorted(kept))).hexdigest()


@cache
def _processor() -> list[str]:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return sorted({line for line in lines if line.partition(":")[0].strip() in _CPU_FACTS})
    with suppress(OSError, subprocess.SubprocessError):
        return [subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)]
    return [platform.processor()]


def _torch_settings() -> list[str]:
    backends = torch.backends
    readers = (
        torch.get_default_dtype,
        torch.get_default_device,
        torch.get_float32_matmul_precision,
        torch.are_deterministic_algorithms_enabled,
        backends.cpu.get_cpu_capability,
        lambda: [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
        lambda: (backends.mkldnn.enabled, backends.cudnn.enabled, backends.cudnn.benchmark),
        lambda: (backends.cudnn.deterministic, backends.cudnn.allow_tf32),
        lambda: [getattr(each, "fp32_precision", None) for each in (backends, backends.cuda.matmul, backends.cudnn)],
    )
    settings = []
    for read in readers:
        # torch refuses to read a precision by its old name once it was set by its new one.
        with suppress(RuntimeError):
            settings.append(str(read()))
    return settings
