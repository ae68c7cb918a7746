"""These modules apply the physical conditions to an environment's MuJoCo model. Importing them needs MuJoCo."""
