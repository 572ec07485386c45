"""Specs, the graph, fingerprints and the state machine. Nothing here does I/O."""
