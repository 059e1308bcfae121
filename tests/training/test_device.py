"""Device selection, with CUDA mocked, and thread limits."""

from functools import cache
from unittest.mock import MagicMock

import torch
from threadpoolctl import threadpool_info

from nas.training import device


def test_unsupported_gpu_is_logged_once_and_not_used(monkeypatch, caplog):
    monkeypatch.setattr(device, "_is_gpu_usable", cache(device._is_gpu_usable.__wrapped__))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", MagicMock(side_effect=RuntimeError("no kernel image is available\nand more")))
    assert (device.select_device(cpu=False), device.count_local_gpus()) == ("cpu", 0)
    assert caplog.messages == ["Training on the CPU, as torch cannot use the GPU: no kernel image is available"]


def test_limit_threads_sets_and_restores_thread_counts(monkeypatch):
    def get_thread_counts():
        return torch.get_num_threads(), {
            pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"
        }

    monkeypatch.setattr(device, "count_training_threads", lambda: 3)
    original_counts = get_thread_counts()
    with device.limit_threads():
        assert get_thread_counts() == (3, {3})
    assert get_thread_counts() == original_counts
