"""`bpfstat doctor`."""
