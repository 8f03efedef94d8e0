"""The training loop, which combines a module, its batches and a `torch.optim` optimizer."""
