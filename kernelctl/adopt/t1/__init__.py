"""This package imports T1 files, the input format of Kernel Tuner and KTT."""
