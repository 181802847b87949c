"""Schedules and supervises the collectors within the CPU budget."""
