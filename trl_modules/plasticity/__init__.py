"""Measuring and repairing loss of plasticity."""
