"""These modules say what the physical conditions do to a MuJoCo model, whatever simulates it."""
