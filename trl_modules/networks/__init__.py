"""Networks, on plain tensors."""
