"""This module replaces servers by logs of their answers, so that their `observe` and `act` can be checked."""

from collections.abc import Mapping

from pytest_policyeval.policies.calling.driver import Driver
from pytest_policyeval.policies.calling.server.policy import ServerPolicy


def stand_ins(drivers: Mapping[str, Driver]) -> dict[str, Driver]:
    """Start logging the servers' next batch, and return by role the drivers that will repeat it.

    There are none unless some server has a function to check.
    """
    servers = {role: driver.given[0] for role, driver in drivers.items() if isinstance(driver.given[0], ServerPolicy)}
    if not any(drivers[role].given[1:] for role in servers):
        return {}
    return {role: drivers[role].with_policy(server.log_next_batch()) for role, server in servers.items()}
