import pytest

from sl_tracker.planning.hardware import find_accelerator


@pytest.mark.parametrize(
    ("device", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA GeForce RTX 4080", 97.5),
        ("rtx4080", 97.5),
        ("NVIDIA GB200", 2500),
        ("NVIDIA L40S", 362),
        ("AMD Instinct MI300X", 1307),
    ],
)
def test_devices_are_found_by_the_name_torch_reports(device, teraflops):
    assert find_accelerator(device).peak == teraflops * 1e12


@pytest.mark.parametrize(
    "device",
    ["cpu", "", "NVIDIA RTX A1000", "NVIDIA L40", "RTX 4080 Laptop GPU", "NVIDIA A100-SXM4-40GB MIG 1g.5gb"],
)
def test_a_similar_name_is_not_taken_for_a_known_chip(device):
    assert find_accelerator(device) is None
