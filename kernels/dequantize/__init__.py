"""The 16-bit matrix that a packed weight stands for."""
