"""Keeps TF32 and kernel search off on a GPU, unless the user has turned them on in torch.

Either one changes a network's results. By default, torch has TF32 off for matrix products and on
for cuDNN's convolutions and recurrent layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pytest_policyeval.schema.setup import GpuArithmetic


def asked_arithmetic() -> GpuArithmetic:
    """Return the settings that are in force inside `without_unasked_tf32`."""
    with without_unasked_tf32():
        tf32 = _has_tf32_products() or _has_tf32_in_cudnn()
    return GpuArithmetic(tf32=tf32, kernel_search=bool(torch.backends.cudnn.benchmark))


@contextmanager
def without_unasked_tf32() -> Iterator[None]:
    """Run a block in which cuDNN uses TF32 only if the user has turned that on for matrix products."""
    if not torch.cuda.is_available() or _has_tf32_products() or not _cudnn_allows_tf32():
        yield
        return
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = True


def _has_tf32_products() -> bool:
    products = torch.backends.cuda.matmul
    # torch 2.9 added this name. Once it has been set, reading the old one may raise.
    if hasattr(products, "fp32_precision"):
        return bool(products.fp32_precision == "tf32")
    return bool(products.allow_tf32)


def _has_tf32_in_cudnn() -> bool:
    cudnn: Any = torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        return "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    return bool(cudnn.allow_tf32)


def _cudnn_allows_tf32() -> bool:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        # The user has chosen cuDNN's precision by its new names, and that choice stays.
        return False
