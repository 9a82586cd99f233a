"""The CPO paper's Circle and Gather tasks."""
