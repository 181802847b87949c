"""Data types and their arithmetic, without kernel access."""
