"""The one description of a device, present or absent. Nothing else in pdecode asks what it is running on."""

from pdecode.devices.device import KERNEL_PLATFORMS, Device
from pdecode.devices.probe import tracing
