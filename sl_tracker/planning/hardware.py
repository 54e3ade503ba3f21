"""Accelerators and their peak speed.

This module imports only the standard library, because the callback reads it.
"""

import re
from typing import NamedTuple

_NVIDIA = "https://www.nvidia.com/en-us/data-center"
_ADA = "https://images.nvidia.com/aem-dam/Solutions/Data-Center/l4/nvidia-ada-gpu-architecture-whitepaper-v2.1.pdf"
_AMD = "https://www.amd.com/en/products/accelerators/instinct"
_TPU = "https://cloud.google.com/tpu/docs/system-architecture-tpu-vm"

# These words mark another chip, or a slice of one, sold under the same number.
_VARIANTS = {"laptop", "mobile", "mig", "super", "ti", "d"}


class Accelerator(NamedTuple):
    name: str
    peak: float  # dense 16-bit FLOP/s with 32-bit accumulation; vendors' "with sparsity" figure is double
    source: str


# The vendors' published peaks, taken second-hand: mostly from torchtitan's and Lightning's tables, which cite
# these pages. Lightning lists half of each GeForce figure, and double the H200 NVL's (with sparsity).
ACCELERATORS = (
    Accelerator("A100", 312e12, f"{_NVIDIA}/a100/"),
    Accelerator("H100", 989e12, f"{_NVIDIA}/h100/"),
    Accelerator("H100 NVL", 835e12, f"{_NVIDIA}/h100/"),
    Accelerator("H100 PCIe", 756e12, f"{_NVIDIA}/h100/"),
    Accelerator("H200", 989e12, f"{_NVIDIA}/h200/"),
    Accelerator("H200 NVL", 835e12, f"{_NVIDIA}/h200/"),
    Accelerator("B200", 2250e12, "https://resources.nvidia.com/en-us-blackwell-architecture"),
    Accelerator("GB200", 2500e12, f"{_NVIDIA}/dgx-gb200"),
    Accelerator("L4", 121e12, _ADA),
    Accelerator("L40S", 362e12, "https://resources.nvidia.com/en-us-l40s/l40s-datasheet-28413"),
    Accelerator("RTX 4080", 97.5e12, _ADA),
    Accelerator("RTX 4090", 165.2e12, _ADA),
    Accelerator("MI300X", 1307e12, f"{_AMD}/mi300/mi300x.html"),
    Accelerator("TPU v4", 275e12, _TPU),
    Accelerator("TPU v5e", 197e12, _TPU),
    Accelerator("TPU v5p", 459e12, _TPU),
    Accelerator("TPU v6e", 918e12, _TPU),
)


def find_accelerator(device_name: str) -> Accelerator | None:
    """Find the entry for a name such as "h100" or "NVIDIA A100-SXM4-80GB", or give None rather than guess."""
    words = _words(device_name)
    matches = [entry for entry in ACCELERATORS if _words(entry.name) <= words]
    if not matches or words & _VARIANTS:
        return None
    return max(matches, key=lambda entry: len(entry.name))


def _words(name: str) -> set[str]:
    return set(re.findall(r"rtx|tpu|[a-z0-9]+", name.lower()))
