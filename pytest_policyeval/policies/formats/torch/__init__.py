"""TorchScript and `torch.export` files."""
