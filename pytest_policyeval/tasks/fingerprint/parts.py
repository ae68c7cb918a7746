"""What a task is made of, in parts that can be compared with those of another day or machine."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_policyeval.tasks.protocol import TaskDefinition

from .code import CodeReader, short_hash

Fingerprint = Mapping[str, Mapping[str, str]]

# What a modeller writes. Derived and internal fields differ between MuJoCo versions for the same model.
_MODEL_FIELDS = {
    "": "qpos0 qpos_spring",
    "opt.": "timestep gravity wind density viscosity integrator cone solver iterations impratio disableflags",
    "body_": "parentid pos quat ipos mass inertia gravcomp",
    "jnt_": "type bodyid pos axis limited range stiffness margin solref solimp actfrcrange",
    "dof_": "armature damping frictionloss",
    "geom_": "type bodyid size pos quat friction condim contype conaffinity margin gap solref solimp rgba",
    "site_": "bodyid pos quat size",
    "cam_": "bodyid pos quat fovy",
    "actuator_": "trntype trnid dyntype gaintype biastype dynprm gainprm biasprm gear ctrlrange forcerange",
    "sensor_": "type objid refid cutoff",
    "tendon_": "range stiffness damping frictionloss",
    "wrap_": "objid prm",
    "eq_": "type obj1id obj2id data",
    "pair_": "geom1 geom2 friction",
    "exclude_": "signature",
    "mesh_": "vert",
    "hfield_": "size data",
    "key_": "qpos qvel ctrl",
}


def fingerprint(parts: TaskDefinition) -> Fingerprint:
    reader = CodeReader()
    for thing in parts.code:
        reader.read(thing)
    parameters = {name: reader.describe(value) for name, value in parts.parameters.items()}
    model = {} if parts.model is None else _model_hashes(parts.model)
    return {"code": reader.code, "parameters": reader.constants | parameters, "model": model}


def differences(then: Fingerprint, now: Fingerprint) -> list[str]:
    """A phrase for each part that changed."""
    changed = {
        part: [name for name in {**then[part], **now[part]} if then[part].get(name) != now[part].get(name)]
        for part in now
    }
    # A field that only one MuJoCo version has is no change to the model.
    changed["model"] = [name for name in changed["model"] if name in then["model"] and name in now["model"]]
    changed["parameters"] = [_moved(name, then["parameters"], now["parameters"]) for name in changed["parameters"]]
    return [
        f"its {part} ({', '.join(names[:5])}{f' and {len(names) - 5} more' if len(names) > 5 else ''})"
        for part, names in changed.items()
        if names
    ]


def _moved(name: str, then: Mapping[str, str], now: Mapping[str, str]) -> str:
    old, new = then.get(name, "unset"), now.get(name, "unset")
    return name if "#" in (old[:1], new[:1]) else f"{name} from {old} to {new}"


def _model_hashes(model: Any) -> dict[str, str]:
    hashes = {}
    for prefix, names in _MODEL_FIELDS.items():
        for name in names.split():
            values = getattr(model.opt, name, None) if prefix == "opt." else getattr(model, prefix + name, None)
            if values is not None:
                # Compilers differ in the last bits. Adding 0 turns -0 into 0.
                rounded = np.round(np.asarray(values, np.float64), 9).astype("<f4") + np.float32(0)
                hashes[prefix + name] = short_hash(rounded.tobytes())
    return hashes
