"""This package is what runs in a GPU's worker process: inputs, references, verification and timing."""
