"""Publishing: moving outputs and logs to where the user asked for them."""
