"""This package writes a bundle's C++ header, from generated code and the .h files here."""
