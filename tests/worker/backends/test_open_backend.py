"""Choosing the backend on a host where Triton cannot serve."""

from unittest import mock

import pytest
import structlog
import torch

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends import open_backend

triton = pytest.importorskip("triton")


class NoCompiler:
    @property
    def active(self):
        raise RuntimeError("Failed to find C compiler.")


def driver_of(backend, arch):
    target = triton.backends.compiler.GPUTarget(backend, arch, 32)
    return mock.Mock(**{"active.get_current_target.return_value": target})


@pytest.mark.parametrize(
    ("driver", "cause"),
    [
        (NoCompiler(), "needs a C compiler"),
        (driver_of("cuda", 75), "sm_80 or later, and this is cuda 75"),
        (driver_of("hip", "gfx942"), "this is hip gfx942"),
    ],
)
def test_the_default_gives_way_to_reference_and_a_requested_triton_is_refused(monkeypatch, driver, cause):
    monkeypatch.setattr(triton.runtime, "driver", driver)
    device = mock.Mock(backend="triton", place=torch.device("meta"))
    with structlog.testing.capture_logs() as lines:
        assert open_backend(None, device, torch.float16, is_deterministic=False).name == "reference"
    assert cause in lines[0]["cause"]
    with pytest.raises(FatalError, match=cause):
        open_backend("triton", device, torch.float16, is_deterministic=False)
