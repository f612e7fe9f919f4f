"""Action distributions, on plain tensors."""
