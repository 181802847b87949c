"""Decides which method supplies each counter, and whether it is exact, estimated or absent."""
