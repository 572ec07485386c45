"""The one loop that carries out the state machine's instructions."""
