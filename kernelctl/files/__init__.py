"""This package says where kernelctl keeps files, and reads, writes and locks them safely."""

from kernelctl.files.locations import KERNELS, PROFILES, cache_folder, expand_home, folders_in
from kernelctl.files.locks import LOCK_FILE, is_on_network, lock_file, locked, locked_descriptor
from kernelctl.files.reading import digest, read_input, read_limited
from kernelctl.files.writing import remove_drafts, sync_folder, write_atomically

__all__ = [
    "KERNELS",
    "LOCK_FILE",
    "PROFILES",
    "cache_folder",
    "digest",
    "expand_home",
    "folders_in",
    "is_on_network",
    "lock_file",
    "locked",
    "locked_descriptor",
    "read_input",
    "read_limited",
    "remove_drafts",
    "sync_folder",
    "write_atomically",
]
