"""Which major version of CUDA suits this node. As a script it prints that, or nothing where there is no driver.

The Makefile runs it before anything is installed, so it imports only the standard library.
"""

import ctypes

NEWEST = 13
_OLDEST_CARD_OF_13 = (7, 5)  # its NVRTC, cuBLASLt and NCCL have no code for earlier ones, such as the V100
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_…


def suitable_cuda(offered: int, capabilities: list[tuple[int, int]]) -> int:
    """The newest version that the driver offers and that serves cards of all these compute capabilities."""
    return min(offered, 12 if any(each < _OLDEST_CARD_OF_13 for each in capabilities) else NEWEST)


def offered_cuda(driver: ctypes.CDLL) -> int | None:
    version = ctypes.c_int()
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value // 1000


def compute_capability(driver: ctypes.CDLL, ordinal: int) -> tuple[int, int]:
    """Of a visible GPU, once the driver has started."""
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    return major.value, minor.value


def _for_this_node() -> int | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, offered = ctypes.c_int(), offered_cuda(driver)
    if not driver.cuInit(0):
        driver.cuDeviceGetCount(ctypes.byref(count))
    return offered and suitable_cuda(offered, [compute_capability(driver, each) for each in range(count.value)])


if __name__ == "__main__":
    print(_for_this_node() or "")
