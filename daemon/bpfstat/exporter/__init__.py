"""The unprivileged process that serves snapshots over HTTP."""
