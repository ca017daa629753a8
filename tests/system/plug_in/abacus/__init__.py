"""The least that a vendor's device plug-in needs."""

import torch

from tokenbus_worker.devices.interface import Device


class Abacus(Device):
    place = torch.device("cpu")
    name = "Abacus 1"
    preference = 99

    @staticmethod
    def present():
        return True

    def room(self, largest_step=None):
        return 256 << 10
