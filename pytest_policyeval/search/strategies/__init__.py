"""The ways in which a search picks its next episodes. Each is a `Strategy`."""
