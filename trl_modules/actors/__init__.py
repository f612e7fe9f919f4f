"""Ready-made keyed actors."""
