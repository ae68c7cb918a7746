"""The list of checkpoint formats. It imports no loader, so a run's folder can be searched without torch."""

from typing import NamedTuple


class Format(NamedTuple):
    """One checkpoint format.

    Attributes:
        module: The module below `formats` that follows the `Loader` protocol.
        suffixes: How its files' names end. `RUN:best` and `RUN:latest` choose among such files.
    """

    module: str
    suffixes: tuple[str, ...] = ()


#: The first format that recognises a file loads it. Formats of whole policies come first, because
#: recognising a state dict means reading its tensors.
FORMATS = (
    Format("lerobot.loader"),
    Format("onnx", (".onnx",)),
    Format("sb3.loader", (".zip",)),
    Format("torch.pt2", (".pt2",)),
    Format("torch.torchscript", (".pt",)),
    Format("rsl_rl.loader", (".pt",)),
)

# Files of weights alone, which the user's load function makes a policy of.
_WEIGHT_SUFFIXES = frozenset({".pt", ".pth", ".ckpt", ".safetensors"})
CHECKPOINT_SUFFIXES = _WEIGHT_SUFFIXES.union(*(each.suffixes for each in FORMATS))
