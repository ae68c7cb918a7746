"""The hash of a policy that is in memory."""

import hashlib
import sys


def weights_sha256(policy: object) -> str | None:
    """Return the SHA-256 of a torch module's weights, or None for any other policy.

    Workers that each made a module with random weights then disagree, as they should.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(policy, torch.nn.Module):
        return None
    tensors = {name: value for name, value in policy.state_dict().items() if type(value) is torch.Tensor}
    if not tensors:
        return None
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        flat = tensor.to_dense().cpu().contiguous().flatten()
        digest.update(name.encode() + flat.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
