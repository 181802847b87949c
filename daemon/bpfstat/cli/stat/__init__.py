"""`bpfstat stat`."""
