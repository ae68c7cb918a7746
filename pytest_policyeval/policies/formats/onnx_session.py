"""Opens a model in ONNX Runtime, and finds out on which device it really runs."""

from typing import Any

from pytest_policyeval.arrays.devices import cuda_index
from pytest_policyeval.arrays.gpu_arithmetic import asked_arithmetic
from pytest_policyeval.base.errors import import_extra
from pytest_policyeval.base.formatting import utf8_path
from pytest_policyeval.schema.setup import GpuArithmetic, Notice

from .checkpoint_file import CheckpointFile

_CUDA = "CUDAExecutionProvider"


def open_session(file: CheckpointFile) -> Any:
    """Return the file's session, and set the file's device to the one that the session uses."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    # More threads would compete with the physics, and could change the order of sums.
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    arithmetic = asked_arithmetic()
    providers: list[Any] = ["CPUExecutionProvider"]
    has_cuda = _CUDA in runtime.get_available_providers()
    if has_cuda and file.device.startswith("cuda"):
        providers.insert(0, (_CUDA, _cuda_options(file.device, arithmetic)))
    session = runtime.InferenceSession(utf8_path(file.path), options, providers=providers)
    # Otherwise an error on the GPU would move the session to the CPU in the middle of a run.
    session.disable_fallback()
    if _CUDA in session.get_providers():
        file._gpu = arithmetic
    elif file.device != "cpu":
        found = f"{file._source.plan.reference}: it ran on the CPU, and not on {file.device}."
        file._device_notice = Notice("ONNX on the CPU", f"{found} {_cause(file.device, has_cuda)}")
        file.device = "cpu"
    return session


def _cuda_options(device: str, arithmetic: GpuArithmetic) -> dict[str, str]:
    """Return the provider's options. Its defaults are TF32 and a search."""
    return {
        "device_id": str(cuda_index(device)),
        "use_tf32": str(int(arithmetic.tf32)),
        "cudnn_conv_algo_search": "EXHAUSTIVE" if arithmetic.kernel_search else "HEURISTIC",
    }


def _cause(device: str, has_cuda: bool) -> str:
    if not device.startswith("cuda"):
        return "ONNX models run on cuda or cpu. --policy-device=cpu ends this notice."
    if has_cuda:
        return "ONNX Runtime could not start CUDA: install the CUDA and cuDNN versions that its build needs."
    return "Install onnxruntime-gpu in place of onnxruntime, or give --policy-device=cpu."
