import os

import numpy as np
import pytest
from torch import nn

from ensemble_plugins.teachers.cache import VectorCache
from ensemble_plugins.teachers.teacher import Teacher

IMAGES = [bytes([number]) * 32 for number in range(200)]
ENTRIES = [(image, (np.full(500, image[0] + 1, np.float16), 0.5)) for image in IMAGES]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_: tmp_path)
    return VectorCache(Teacher(nn.Linear(1, 1), {}, (32, 32), "a"), None)


@pytest.mark.parametrize("lost", [1, 700, 4096, 100_000, 10**9])
def test_a_truncated_cache_gives_nothing_wrong_and_is_replaced(cache, lost):
    cache.write(ENTRIES)
    os.truncate(cache.path, max(10, cache.path.stat().st_size - lost))
    assert cache.read(IMAGES) == {}
    cache.write(ENTRIES)
    assert [vector[-1] for vector, _ in cache.read(IMAGES).values()] == [*range(1, 201)]


@pytest.mark.parametrize("at_once", [5, 200])
def test_the_cache_keeps_its_newest_entries_within_a_bound(cache, monkeypatch, at_once):
    monkeypatch.setattr("ensemble_plugins.io.databases.MOST_CACHE_BYTES", 100_000)
    for start in range(0, 200, at_once):
        cache.write(ENTRIES[start : start + at_once])
    kept = [*cache.read(IMAGES)]
    assert cache.path.stat().st_size <= 125_000
    assert len(kept) > 40
    assert kept == IMAGES[-len(kept) :]
