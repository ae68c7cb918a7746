"""xdist workers on other machines."""
