"""These modules declare conditions: their ranges, units and nominal values. They apply none."""
