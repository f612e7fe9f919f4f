"""Wrappers by name, for configuration files and for models written for DI-engine."""
