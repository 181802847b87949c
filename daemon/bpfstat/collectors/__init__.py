"""Reads counters and samples from the kernel."""
