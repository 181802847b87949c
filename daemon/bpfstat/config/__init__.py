"""Parses settings, events, selectors and filters from flags and configuration files."""
