"""Answers questions about a batch from its journal, with or without a live driver."""
