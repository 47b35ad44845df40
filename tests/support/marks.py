"""These marks skip the tests whose optional tools are missing."""

import os
from pathlib import Path

import pytest

needs_hiprtc = pytest.mark.skipif(
    not Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib/libhiprtc.so").exists(), reason="needs hipRTC"
)
