"""The names that a page shows."""


class Labels(dict[str, str]):
    """Maps `return`, a limit's name or a signal's name to the user's text for it, or else to itself."""

    def __missing__(self, name: str) -> str:
        return name
