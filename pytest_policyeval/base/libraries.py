"""This module lists the libraries whose versions matter to a run, by their distributions' names."""

#: A report records the versions of these.
REPORTED_LIBRARIES = (
    "pytest-policyeval",
    "pytest",
    "mujoco",
    "mujoco-warp",
    "gymnasium",
    "numpy",
    "scipy",
    "torch",
)

#: These can change an episode, so a remote worker must have the controller's versions of them.
EPISODE_LIBRARIES = (
    *(name for name in REPORTED_LIBRARIES if name != "pytest"),
    "warp-lang",
    "onnxruntime",
    "stable-baselines3",
    "sb3-contrib",
    "lerobot",
    "mjlab",
    "isaaclab",
    "jax",
    "jaxlib",
    "mujoco-mjx",
    "brax",
    "playground",
    "dm-control",
    "robosuite",
)
