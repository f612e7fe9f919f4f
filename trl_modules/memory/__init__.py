"""Per-env memory that trains on exactly what it acted on."""
