"""From a kernel or a model of the user's to something that can be tuned."""
