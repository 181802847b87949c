"""The `sample` method: which program is on the kernel's stack at random moments."""
