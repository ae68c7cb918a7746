"""The loaders of TorchScript and `torch.export` files, and the policy that runs both."""
