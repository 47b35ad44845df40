"""This package has one module for each compiler."""
