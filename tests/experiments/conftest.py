collect_ignore = ["typed"]  # Programs for type checkers, which must not be run.
