"""The built-in kernels: a folder for each operator, and include/ for the device code that they share."""
