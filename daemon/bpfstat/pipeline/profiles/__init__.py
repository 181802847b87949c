"""Profiles, which are made from the stack samples that hit programs."""
