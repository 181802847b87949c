"""Derives counters, costs and profiles from the collectors' readings."""
