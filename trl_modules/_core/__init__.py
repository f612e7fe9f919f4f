"""Plumbing that the keyed modules share. Nothing here is public."""
