import threading

import pytest
import torch
from training.trainer_helpers import TrainerComponents

from buzzasr.models.device import Hardware
from buzzasr.training.collation import Collator
from buzzasr.training.distributed import DistributedContext
from buzzasr.training.loader import BatchLoader


@pytest.fixture
def components(random_model_directory):
    return TrainerComponents(random_model_directory)


def create_loader(components, thread_count, read_audio=None, distributed=None):
    collator = Collator(
        components.model, read_audio or components.batch_source.read_audio, components.hardware, components.config
    )
    return BatchLoader(collator, components.state, distributed or DistributedContext(), thread_count)


def list_tensors(micro_batches):
    return [vars(batch) | {"ctc_targets": vars(batch.ctc_targets)} for batch in micro_batches]


@pytest.mark.parametrize("distributed", [DistributedContext(), DistributedContext(rank=1, world_size=2)], ids=str)
def test_prefetched_batches_equal_those_loaded_on_demand(components, distributed):
    loader = create_loader(components, 3, distributed=distributed)
    on_demand_loader = create_loader(components, 0, distributed=distributed)
    batches = loader.prefetch_batches(components.speech_batches)
    for index, (examples, expected_examples) in enumerate(zip(batches, components.speech_batches, strict=True)):
        if index == 2:
            # As after an out-of-memory error, when later batches have been collated already.
            components.state.micro_batch_seconds = 5
        actual = loader.load_micro_batches(examples)
        expected = on_demand_loader.load_micro_batches(expected_examples)
        torch.testing.assert_close(list_tensors(actual), list_tensors(expected), atol=0, rtol=0)


def test_prefetching_reads_no_audio_on_the_training_thread(components):
    def read_audio(audio):
        threads.add(threading.current_thread())
        return components.batch_source.read_audio(audio)

    threads = set()
    loader = create_loader(components, 3, read_audio)
    for examples in loader.prefetch_batches(components.speech_batches):
        list(loader.load_micro_batches(examples))
    assert threads
    assert threading.current_thread() not in threads


def test_an_error_in_a_prefetch_thread_reaches_the_training_thread(components):
    def read_audio(_):
        raise OSError("unreadable")

    loader = create_loader(components, 3, read_audio)
    with pytest.raises(OSError, match="unreadable"):
        next(loader.prefetch_batches(components.speech_batches))


def test_a_gpu_gets_micro_batches_of_balanced_sizes(random_model_directory):
    components = TrainerComponents(random_model_directory, short_context=False)
    collator = Collator(
        components.model, components.batch_source.read_audio, Hardware(torch.device("cuda")), components.config
    )
    groups = collator.split_micro_batches(components.build_clean_batch(12), max_seconds=300)
    assert [len(group) for group in groups] == [6, 6]


def test_the_mixed_length_batch_is_one_padded_and_augmented_micro_batch(components):
    [batch] = create_loader(components, 0).load_micro_batches(components.build_mixed_length_batch())
    assert batch.lengths.min() < batch.audio.shape[1]
    assert batch.spec_augment_masks
