"""This package writes MCAP files for 3D viewers, and the viewers' layouts."""
