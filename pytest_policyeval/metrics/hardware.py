"""Computes the metrics of `hardware=True` for one episode."""

from .trajectory import HardwareSeries

# Below this distance, in metres, the robot has not travelled.
_SHORTEST_FOR_TRANSPORT = 0.05


def hardware_metrics(series: HardwareSeries, dt: float) -> dict[str, float]:
    """Return those of the metrics that apply. `dt` is the seconds for each action."""
    energy = series.work.sum()
    found = {
        "max_body_force_n": series.body_forces.max(),
        "max_torque_ratio": series.torque_ratios.max(),
        "torque_saturation": series.saturation.mean(),
        "energy_j": energy,
    }
    weight_times_distance = (series.weights * series.distances).sum()
    if series.distances.sum() >= _SHORTEST_FOR_TRANSPORT and weight_times_distance > 0:
        found["cost_of_transport"] = energy / weight_times_distance
    if len(series.action_changes) > 1:
        found["action_rate"] = series.action_changes[1:].mean() / dt
    return found
