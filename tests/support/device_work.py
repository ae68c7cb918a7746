"""Counts, on any device, what the host would ask of a GPU in each step."""

from collections import Counter

import torch
import warp as wp
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# A kernel that is launched on its own is one that was not captured.
_WARP_WAITS = ("synchronize", "synchronize_device", "synchronize_stream", "launch", "launch_tiled", "capture_while")


class DeviceWork:
    """Counts while it is entered. Each counter is by `step`, which the task sets."""

    def __init__(self, monkeypatch):
        self.step = 0
        # Whatever would make the host wait.
        self.waits = Counter()
        # Torch's operators, without those that only make a view.
        self.operators = Counter()
        self.graph_launches = Counter()
        self.captures = Counter()
        self._modes = _Conversions(self), _Operators(self)
        self._count(monkeypatch, wp.array, "numpy", self.waits)
        for name in _WARP_WAITS:
            self._count(monkeypatch, wp, name, self.waits)
        self._count(monkeypatch, wp, "capture_launch", self.graph_launches)
        self._count(monkeypatch, wp.ScopedCapture, "__enter__", self.captures)

    def __enter__(self):
        for mode in self._modes:
            mode.__enter__()

    def __exit__(self, *error):
        for mode in reversed(self._modes):
            mode.__exit__(*error)

    def _count(self, monkeypatch, owner, name, counter):
        real = getattr(owner, name)

        def counted(*arguments, **keywords):
            counter[self.step] += 1
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)


class _Conversions(TorchFunctionMode):
    def __init__(self, work):
        self._work = work

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        name = function.__name__
        # A copy to the device waits too, unless it is from pinned memory.
        sends = name in ("tensor", "as_tensor", "asarray") and not torch.is_tensor(arguments[0])
        if name in ("numpy", "tolist", "cpu", "item", "__array__") or (sends and keywords.get("device")):
            self._work.waits[self._work.step] += 1
        return function(*arguments, **keywords)


class _Operators(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator.__name__.startswith(("index.", "index_put")):
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if waits:
            self._work.waits[self._work.step] += 1
        if not operator.is_view:
            self._work.operators[self._work.step] += 1
        return operator(*arguments, **keywords or {})
