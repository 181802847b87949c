"""Discovers the loaded maps, with their names, owners, memory usage and entry counts."""
