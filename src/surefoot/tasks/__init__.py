"""The built-in benchmark tasks."""
