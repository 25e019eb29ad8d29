"""What this machine offers to TensorFlow."""

import functools
import re
from pathlib import Path
from typing import Any, Optional

from tensorflow.python.client import device_lib
from tensorflow.python.framework import test_util

from mpcompat.adapter import VERSION, tf


def gpu_capability(config: Any) -> Optional[float]:
    """The lowest compute capability of the GPUs that a Session with `config` gets, if any."""
    if config.device_count.get("GPU") == 0:
        return None
    if not tf.config.experimental.list_physical_devices("GPU"):
        return None
    # The first listing fixes each GPU's allocator, so it must see the Session's own options.
    found = [
        re.search(r"compute capability: (\d+\.\d+)", device.physical_device_desc)
        for device in device_lib.list_local_devices(config)
        if device.device_type == "GPU"
    ]
    return min((float(match.group(1)) if match else 0.0 for match in found), default=None)


@functools.lru_cache(maxsize=None)
def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 in hardware (AVX512-BF16 or AMX)."""
    info = Path("/proc/cpuinfo")
    return info.exists() and bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", info.read_text()))


def uses_onednn() -> bool:
    """Whether CPU products go to a oneDNN that knows bfloat16."""
    return VERSION >= (2, 5) and test_util.IsMklEnabled()
