"""Errors, validation, formatting and atomic writes, which every layer uses. It needs only the standard library."""
