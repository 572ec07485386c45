"""Gathers like attempts into a provider's arrays, and follows each element to its outcome."""
