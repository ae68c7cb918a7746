"""This module lists the libraries whose versions matter to a run, by their distributions' names."""

from collections.abc import Iterable
from importlib import metadata

WARP_LIBRARIES = ("mujoco-warp", "warp-lang")
#: A stored baseline must have run on the same versions of those of these that its task may use.
SIMULATORS = (
    *("mujoco", *WARP_LIBRARIES, "gymnasium", "dm-control", "robosuite"),
    *("mjlab", "isaaclab", "mujoco-mjx", "brax", "playground"),
)

#: A report records the versions of these.
REPORTED_LIBRARIES = ("pytest-policyeval", "pytest", *SIMULATORS, "numpy", "scipy", "torch")

#: These can change an episode, so a remote worker must have the controller's versions of them.
EPISODE_LIBRARIES = (
    *(name for name in REPORTED_LIBRARIES if name != "pytest"),
    *("onnxruntime", "stable-baselines3", "sb3-contrib", "lerobot", "jax", "jaxlib"),
)


def versions_of(libraries: Iterable[str]) -> dict[str, str]:
    """Return the version of each of these libraries that is installed."""
    versions = {}
    for library in libraries:
        try:
            versions[library] = metadata.version(library)
        except metadata.PackageNotFoundError:
            continue
    return versions
