"""One adapter for each form in which users bring an environment."""
