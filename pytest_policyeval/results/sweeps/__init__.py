"""The results of sweeps: each side's curve, their comparison, and what reports say of them."""
