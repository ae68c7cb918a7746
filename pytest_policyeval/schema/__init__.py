"""Plain data that crosses layers and processes. It needs only the standard library."""
