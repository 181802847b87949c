"""Discovers the loaded programs, their owners and attach points, and kernel features."""
