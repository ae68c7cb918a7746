"""Plain data that passes between the layers and between workers. Standard library only."""
