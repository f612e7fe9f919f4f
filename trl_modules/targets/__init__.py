"""Frozen copies of networks: targets and teachers."""
