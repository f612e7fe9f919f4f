"""Exploration noise for continuous actions."""
