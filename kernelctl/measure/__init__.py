"""This package verifies and times configs on GPUs.

A call goes from `RunnerPool`, which picks a GPU, to that GPU's `LocalRunner`, which sends it to a `GpuWorker` in a
child process. On a cluster, a `DaskRunner` carries it to a `LocalRunner` on another machine.
"""
