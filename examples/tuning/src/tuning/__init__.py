"""A small model search, as a package."""
