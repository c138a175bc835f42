"""The device that the kit's trainers train on."""

from kit import pretend_device

DEVICE = "cpu"  # The fixture `device` sets it for the length of a test.


def current_device():
    return DEVICE


def use_device(device):
    """Give a child its parent's device, since the last digits of a logged norm depend on it."""
    global DEVICE
    if device == pretend_device.NAME:
        pretend_device.install()
    DEVICE = device
