"""The training loop. It touches no files."""
