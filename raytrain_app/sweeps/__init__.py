"""A sweep without Ray: its file, its search, its folder and its results."""
