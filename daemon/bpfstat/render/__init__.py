"""Formats snapshots as messages, tables, pprof, flame graphs and HTML."""
