"""The CUDA device's handling of faults, with torch's own CUDA calls replaced."""

import itertools
from unittest import mock

import pytest
import structlog
import torch

from tokenbus_common.bus.connection import ConnectionLostError
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices import open_device
from tokenbus_worker.devices.cuda import CudaDevice, wait_for_event


@pytest.mark.parametrize("num_gpus", [0, 1])
def test_a_gpu_whose_driver_is_too_old_is_named_in_a_warning(monkeypatch, num_gpus):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("The NVIDIA driver is too old")))
    with structlog.testing.capture_logs() as lines:
        assert open_device(WorkerSettings()).place.type == "cpu"
    assert [line["cause"] for line in lines] == ["The NVIDIA driver is too old"] * num_gpus


def test_opening_a_gpu_turns_cudnn_attention_off(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.Mock(device_count=lambda: 1))
    torch.backends.cuda.enable_cudnn_sdp(True)
    CudaDevice(WorkerSettings(), 0)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_step_that_hangs_in_a_collective_ends_in_a_rejoin():
    wait_for_event(mock.Mock(query=iter([False, False, True]).__next__), timeout=60)
    with pytest.raises(ConnectionLostError, match="another rank did not answer"):
        wait_for_event(mock.Mock(query=itertools.repeat(False).__next__), timeout=0.01)
