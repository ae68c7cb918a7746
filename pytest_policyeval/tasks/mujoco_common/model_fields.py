"""Reads and hashes the fields of a MuJoCo model that say what world it is."""

import hashlib
from typing import Any

import numpy as np

# The fields that a modeller writes, by prefix. Derived and internal fields differ between MuJoCo
# versions for the same model.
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


def authored_fields(model: Any) -> dict[str, Any]:
    """Return the fields that a modeller writes, by name."""
    fields = {}
    for prefix, names in _MODEL_FIELDS.items():
        for name in names.split():
            if prefix == "opt.":
                values = getattr(model.opt, name, None)
            else:
                values = getattr(model, prefix + name, None)
            if values is not None:
                fields[prefix + name] = values
    return fields


def world_hash(data: Any) -> str:
    """Return a hash of what a task may draw for an episode, beyond its positions and velocities."""
    fields = authored_fields(data.model)
    # Meshes can take megabytes, and another mesh shows in its geom's size and its body's inertia.
    del fields["mesh_vert"]
    # Colours matter only to a camera, and then they show in the first observation.
    del fields["geom_rgba"]
    arrays = [*fields.values(), data.model.body_iquat, data.mocap_quat, data.act, data.eq_active]
    content = b"".join(np.asarray(array).tobytes() for array in arrays)
    return hashlib.blake2b(content, digest_size=8).hexdigest()
