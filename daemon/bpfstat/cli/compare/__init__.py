"""`bpfstat compare`."""
