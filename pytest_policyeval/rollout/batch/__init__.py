"""The bookkeeping of one batch, in numpy arrays or in tensors on a device."""
