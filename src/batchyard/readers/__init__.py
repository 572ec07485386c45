"""Batch files, sheets and settings: text in, typed values out."""
