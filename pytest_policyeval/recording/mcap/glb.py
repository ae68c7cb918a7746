"""This module encodes one coloured mesh as a binary glTF file."""

import json
import struct

import numpy as np

from pytest_policyeval.arrays.trees import Array

# These are glTF's codes for component types.
_FLOAT = 5126
_UNSIGNED_INT = 5125
_HEADER_BYTES = 12


def glb(vertices: Array, faces: Array, rgba: Array) -> bytes:
    """Return the file's bytes. It has no normals, so viewers shade each face flat.

    Args:
        vertices: The positions in metres, with z up, of shape (vertices, 3).
        faces: The vertex indices of each triangle, of shape (faces, 3).
        rgba: The sRGB colour and the opacity, each from 0 to 1.
    """
    # glTF has y up, and viewers turn it back to z.
    positions = np.stack([vertices[:, 0], vertices[:, 2], -vertices[:, 1]], axis=1).astype("<f4")
    points = positions.tobytes()
    indices = faces.astype("<u4").tobytes()
    # glTF's colours are linear.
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
    # A chunk's length must be a multiple of 4.
    text += b" " * (-len(text) % 4)
    body = _chunk(b"JSON", text) + _chunk(b"BIN\0", points + indices)
    return struct.pack("<4sII", b"glTF", 2, _HEADER_BYTES + len(body)) + body


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack("<I4s", len(content), kind) + content
