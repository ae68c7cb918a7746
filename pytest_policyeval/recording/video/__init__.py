"""Camera frames and MP4s, rendered in a child process."""
