"""The `kernel` method: the kernel's own count and time of every program's runs."""
