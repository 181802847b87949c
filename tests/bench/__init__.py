"""`make bench`: measures the overhead of bpfstat and of comparable tools in one run."""
