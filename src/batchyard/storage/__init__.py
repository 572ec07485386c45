"""Reading, judging and publishing files."""
