"""One coloured mesh as a binary glTF file."""

import json
import struct

import numpy as np

from pytest_policyeval.arrays.trees import Array

_FLOAT, _UNSIGNED_INT = 5126, 5125


def glb(vertices: Array, faces: Array, rgba: Array) -> bytes:
    """With no normals, viewers shade each face flat."""
    # glTF has y up, and viewers turn it back to z.
    positions = np.stack([vertices[:, 0], vertices[:, 2], -vertices[:, 1]], axis=1).astype("<f4")
    points, indices = positions.tobytes(), faces.astype("<u4").tobytes()
    # Its colours are linear.
    surface = {"baseColorFactor": [*(rgba[:3] ** 2.2).tolist(), float(rgba[3])], "metallicFactor": 0}
    bounds = {"min": positions.min(axis=0).tolist(), "max": positions.max(axis=0).tolist()}
    document = {
        "asset": {"version": "2.0"},
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "indices": 1, "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": surface, "alphaMode": "OPAQUE" if rgba[3] == 1 else "BLEND"}],
        "accessors": [
            {"bufferView": 0, "componentType": _FLOAT, "count": len(positions), "type": "VEC3", **bounds},
            {"bufferView": 1, "componentType": _UNSIGNED_INT, "count": faces.size, "type": "SCALAR"},
        ],
        "bufferViews": [
            {"buffer": 0, "byteLength": len(points)},
            {"buffer": 0, "byteOffset": len(points), "byteLength": len(indices)},
        ],
        "buffers": [{"byteLength": len(points) + len(indices)}],
    }
    text = json.dumps(document).encode()
    chunks = ((b"JSON", text + b" " * (-len(text) % 4)), (b"BIN\0", points + indices))
    body = b"".join(struct.pack("<I4s", len(content), kind) + content for kind, content in chunks)
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body
