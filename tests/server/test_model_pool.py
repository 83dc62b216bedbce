import asyncio

import pytest
from fake_model import write_fake_model

from buzzasr import BuzzError
from buzzasr.server.model_pool import ModelPool, estimate_model_bytes
from buzzasr.server.registry import ServedModel


@pytest.fixture
def models(tmp_path):
    return [ServedModel.from_path(write_fake_model(tmp_path / name, {"kat": "ka"})) for name in "abc"]


def create_pool(models, capacity):
    return ModelPool(lambda directory: directory.name, capacity * estimate_model_bytes(models[0].directory))


async def use_models(pool, models):
    for model in models:
        async with pool.acquire_model(model):
            pass


def test_the_least_recently_used_model_is_evicted(models):
    first, second, third = models
    pool = create_pool(models, capacity=2)
    asyncio.run(use_models(pool, [first, second, first, third]))
    assert list(pool.loaded_models) == [first, third]


def test_an_idle_model_is_evicted_before_one_in_use(models):
    pool = create_pool(models, capacity=2)

    async def use_others_while_holding_first():
        async with pool.acquire_model(models[0]):
            await use_models(pool, models[1:])

    asyncio.run(use_others_while_holding_first())
    assert list(pool.loaded_models) == [models[0], models[2]]


def test_a_model_over_the_budget_is_rejected(models):
    with pytest.raises(BuzzError, match="Raise --memory"):
        create_pool(models, capacity=0.5).check_memory_budget(models[0])
