"""The environment that torchrun and `accelerate launch` give each process."""

import os


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, which are 0 and 1 without a launcher."""
    is_launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_launched else (0, 1)
