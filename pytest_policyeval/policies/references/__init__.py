"""The code that finds what a reference such as `runs/hopper:best` names, without loading it."""
