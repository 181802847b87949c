"""`bpfstat top`."""
