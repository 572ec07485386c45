"""One attempt on this machine. `steps` lists its steps in their order."""
