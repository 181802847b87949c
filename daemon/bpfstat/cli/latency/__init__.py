"""`bpfstat latency`."""
