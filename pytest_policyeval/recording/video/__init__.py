"""This package renders camera frames and MP4s, in a child process."""
