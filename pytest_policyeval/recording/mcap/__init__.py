"""MCAP files for 3D viewers, and their layouts."""
