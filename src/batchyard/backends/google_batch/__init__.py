"""The Google Batch back end."""
