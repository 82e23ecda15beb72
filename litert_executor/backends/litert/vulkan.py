"""Whether the only GPU is one that a driver emulates. LiteRT's WebGPU accelerator would take that without a word."""

import ctypes
import functools

_CPU = 4  # VkPhysicalDeviceType
_TYPE_FIELD, _PROPERTY_WORDS = 4, 512  # in a VkPhysicalDeviceProperties, with room to spare
_MOST_DEVICES = 32


@functools.cache
def has_only_emulated_gpus() -> bool:
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:  # as on macOS, whose Metal has no emulation
        return False
    settings, instance = (ctypes.c_uint64 * 8)(1), ctypes.c_void_p()  # a VkInstanceCreateInfo with nothing asked for
    if vulkan.vkCreateInstance(settings, None, ctypes.byref(instance)):
        return False
    count, devices, kinds = ctypes.c_uint32(_MOST_DEVICES), (ctypes.c_void_p * _MOST_DEVICES)(), set()
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) >= 0:
        for device in devices[: count.value]:
            properties = (ctypes.c_uint32 * _PROPERTY_WORDS)()
            vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
            kinds.add(properties[_TYPE_FIELD])
    vulkan.vkDestroyInstance(instance, None)
    return kinds == {_CPU}
