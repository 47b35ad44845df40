"""These are the peers that `kernelctl bench` compares the expert layer with."""
