"""The docs' recipes for servers and for `observe` and `act`, and the plain loop that they must equal."""

import shlex

import gymnasium
import recipes


def run_recipe(project, heading, address=None, *arguments):
    """Save a section's code under its title, and run its command against a server of the test's own."""
    name, code = recipes.block(heading, "python")
    project.write(name, code)
    if address is None:
        return project.run(name, *arguments)
    _, command = recipes.block(heading, "sh")
    assert "ws://localhost:8000," in command
    return project.run(*shlex.split(command.replace("ws://localhost:8000", address))[1:], *arguments)


def outcomes(project, role="policy"):
    return recipes.outcomes(row for row in project.rows() if row["role"] == role)


def reacher_episode(seed, policy):
    """Success, steps and return, with Gymnasium alone."""
    with gymnasium.make("Reacher-v5") as env:
        observation, _ = env.reset(seed=seed)
        steps, total, over = 0, 0.0, False
        while not over:
            observation, reward, terminated, truncated, info = env.step(policy(observation))
            steps, total, over = steps + 1, total + float(reward), terminated or truncated
    return bool(info["reward_dist"] > -0.02), steps, total


def reach(state):
    """Torques that pull Reacher's fingertip towards its target, often far enough."""
    speed, (dx, dy) = state[6:8], state[8:10]
    tip_x, tip_y = state[4] + dx, state[5] + dy
    elbow_x, elbow_y = 0.1 * state[0], 0.1 * state[2]
    gradient = [tip_x * dy - tip_y * dx, (tip_x - elbow_x) * dy - (tip_y - elbow_y) * dx]
    return [max(-0.9, min(0.9, -20 * slope - 0.03 * rate)) for slope, rate in zip(gradient, speed, strict=True)]
