"""The environment contracts, and adapters from each form that users bring."""
