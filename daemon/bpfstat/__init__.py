"""Measures the CPU and memory usage of the BPF programs on a host."""

__version__ = "0.2.0"
