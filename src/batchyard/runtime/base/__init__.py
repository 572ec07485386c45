"""Files, the event loop and errors, which all other parts of the runtime use."""
