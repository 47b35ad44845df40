"""This package compiles sources to cubins, caches them, and reads what they need of a GPU. It needs no GPU itself."""
