"""The wire format, and the server and client of the daemon's Unix socket."""
