"""The daemon's main loop, reload, and supervision of the exporter process."""
