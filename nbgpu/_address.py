"""Where the project lives."""

# Its GitHub page, as "https://github.com/OWNER/REPO". After setting it, run `make tutorials`.
ADDRESS: str | None = None


def page(path: str) -> str:
    """The address of a file in the project; while there is none, its path in a checkout."""
    return f"{ADDRESS}/blob/main/{path}" if ADDRESS else path
