"""The shard and the GPU that torchrun's and Slurm's environment variables select."""

import os

import pytest
import torch

from advtransfer.study.execution.local import choose_shard_device
from advtransfer.study.execution.tasks import Shard, parse_shard


@pytest.mark.parametrize(
    ("task_ids", "step", "expected_indices", "expected_count"),
    [
        ([0, 1, 2], 1, [0, 1, 2], 3),
        ([1, 2, 3], 1, [1, 2, 0], 3),
        ([10, 11, 12], 1, [1, 2, 0], 3),
        ([0, 3, 6], 3, [0, 1, 2], 3),
        ([3], 1, [0], 1),
        ([3, 7, 9], 1, [0, 0, 0], 1),
    ],
)
def test_array_tasks_cover_all_shards(monkeypatch, task_ids, step, expected_indices, expected_count):
    for task_id, expected_index in zip(task_ids, expected_indices, strict=True):
        values = {"ID": task_id, "COUNT": len(task_ids), "MIN": task_ids[0], "MAX": task_ids[-1], "STEP": step}
        monkeypatch.setattr(os, "environ", {f"SLURM_ARRAY_TASK_{key}": str(value) for key, value in values.items()})
        assert parse_shard("auto") == Shard(expected_index, expected_count)


@pytest.mark.parametrize(
    ("variables", "device", "expected"),
    [
        ({"SLURM_LOCALID": "2"}, None, "cuda:2"),
        ({"SLURM_LOCALID": "5"}, "cuda", "cuda:1"),
        ({"SLURM_LOCALID": "0", "LOCAL_RANK": "3"}, None, "cuda:3"),
        ({"SLURM_LOCALID": "2"}, "cuda:0", "cuda:0"),
    ],
)
def test_local_rank_selects_one_of_four_gpus(monkeypatch, variables, device, expected):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert choose_shard_device(device) == expected
