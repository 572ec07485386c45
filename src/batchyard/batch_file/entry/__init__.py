"""One entry of a batch file, from its checks to the call that adds its job for a row."""
