"""The `probe` method: an fentry and an fexit program on each selected program."""
