"""`bpfstat profile`."""
