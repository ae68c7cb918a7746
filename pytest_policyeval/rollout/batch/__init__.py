"""This package keeps track of one running batch, in numpy arrays or in tensors on a device."""
