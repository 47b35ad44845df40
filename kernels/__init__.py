"""This package has a folder for each built-in kernel, and include/ for the code that they share."""
