"""The instruction set and the threads."""
