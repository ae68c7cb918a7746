"""The inputs from outside the project: Python, the libraries, this package and the processor."""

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

# Variables with these prefixes choose kernels or renderers. Compiled code reads them, which
# Python cannot observe.
_VARIABLE_PREFIXES = (
    *("ATEN_", "CUBLAS_", "CUDNN_", "DNNL_", "GALLIUM_", "JAX_", "LD_PRELOAD", "LIBGL_", "MESA_", "MKL_", "MUJOCO_"),
    *("NPY_", "NVIDIA_TF32", "OMP_", "ONEDNN_", "OPENBLAS_", "ORT_", "PYOPENGL_", "TF_", "TORCH_", "XLA_"),
)
_CPU_FACTS = ("vendor_id", "cpu family", "model", "model name", "flags", "CPU implementer", "CPU part", "Features")


def machine(files: Files) -> str:
    """Return one hash of all the inputs from outside the project."""
    own_sources = {}
    for path in PACKAGE_FOLDER.rglob("*.py"):
        name = path.relative_to(PACKAGE_FOLDER).as_posix()
        own_sources[name] = _source_hash(str(path), files)
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLE_PREFIXES)}
    python = (sys.version, platform.system(), platform.machine(), platform.libc_ver())
    return digest(own_sources, python, list(_libraries(files)), _processor(), variables, _torch_settings())


def accelerator(device: str | None) -> str | None:
    """Describe the kind of a device, without saying which of a machine's cards it is."""
    if device is None or not device.startswith("cuda"):
        return device
    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}"


def _source_hash(path: str, files: Files) -> str:
    # This raises an error if the file has changed since it was imported.
    files.as_imported(path)
    return files.content(path)


def _libraries(files: Files) -> Iterator[str]:
    """Describe every installed library. One that is merely present can change what another does."""
    folders = [Path(entry) for entry in sys.path if Path(entry).name in LIBRARY_FOLDERS]
    for folder in dict.fromkeys(folders):
        for info in sorted(folder.glob("*-info")):
            record = info / "RECORD"
            if not record.is_file():
                yield info.name
            elif not _is_editable(info):
                yield info.name + _record_hash(record, files.as_imported(str(record)))


def _is_editable(info: Path) -> bool:
    """Return whether a library is an editable install.

    Its modules are then keyed as the project's are, and its version may change with each commit.
    """
    try:
        origin = json.loads((info / "direct_url.json").read_bytes())
        return origin["dir_info"]["editable"] is True
    except (OSError, ValueError, KeyError, TypeError):
        return False


@lru_cache(maxsize=4096)
def _record_hash(record: Path, _: Signature) -> str:
    """Hash a library's list of file hashes, which `pip install .` changes even at one version.

    The signature is only there to invalidate the memo.
    """
    lines = [line for line in record.read_bytes().splitlines() if _is_library_content(line)]
    return hashlib.sha256(b"\n".join(sorted(lines))).hexdigest()


def _is_library_content(line: bytes) -> bool:
    """Leave out bytecode, metadata, and scripts, which hold the path of the environment."""
    return not (line.startswith(b"..") or b".pyc," in line or b".dist-info/" in line)


@cache
def _processor() -> list[str]:
    """Describe the CPU's model and instruction sets."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return sorted({line for line in lines if line.partition(":")[0].strip() in _CPU_FACTS})
    with suppress(OSError, subprocess.SubprocessError):
        return [subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)]
    return [platform.processor()]


def _torch_settings() -> list[str]:
    """Return torch's global settings that can change a result."""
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
