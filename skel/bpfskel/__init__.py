"""A small typed layer over libbpf, BTF and perf events."""
