"""What the host has: cores, memory and GPUs. No other package calls `torch.cuda`."""
