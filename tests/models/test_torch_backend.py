import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import compute_cer, read_demo_clips, read_demo_rows
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from buzzasr import BuzzError
from buzzasr.audio import WINDOW_SAMPLES
from buzzasr.inference.driver import DecodingDriver
from buzzasr.models.device import Hardware
from buzzasr.models.torch_backend import TorchBackend, create_worker_pool

CLIPS = read_demo_clips("test", 6)


def transcribe_texts(driver, clips, language_token="ka"):
    return [transcript.text for transcript in driver.transcribe_clips(clips, [language_token] * len(clips))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decoding", "options"), [("greedy", {}), ("paper", {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2})]
)
def test_stock_model_matches_transformers(whisper_tiny_directory, whisper_tokenizer, decoding, options):
    features = WhisperFeatureExtractor()(CLIPS[:2], sampling_rate=16_000, return_tensors="pt").input_features
    reference_model = WhisperForConditionalGeneration.from_pretrained(whisper_tiny_directory)
    expected_ids = reference_model.generate(features, language="it", **options).tolist()
    driver = DecodingDriver.load(whisper_tiny_directory, decoding, "cpu", "full")
    assert transcribe_texts(driver, CLIPS[:2], "it") == list(map(whisper_tokenizer.decode, expected_ids))


@pytest.mark.parametrize("decoding", ["auto", "ctc", "greedy", "beam"])
def test_trained_model_recognises_unseen_speech(trained_run_directory, decoding, device):
    hypotheses = transcribe_texts(DecodingDriver.load(trained_run_directory, decoding, device), CLIPS)
    assert compute_cer([row["text"] for row in read_demo_rows("test", 6)], hypotheses) < 25


def test_stock_model_encodes_one_full_window_for_detection_and_decoding(whisper_tiny_directory):
    driver = DecodingDriver.load(whisper_tiny_directory, device="cpu")
    input_shapes = []
    log_mel = driver.backend.bundle.model.encoder.log_mel
    log_mel.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape))
    transcribe_texts(driver, CLIPS[:1], None)
    assert input_shapes == [(1, WINDOW_SAMPLES)]


def test_damaged_lm_file_is_named(trained_run_directory, tmp_path):
    model_directory = shutil.copytree(trained_run_directory / "model", tmp_path / "model")
    (model_directory / "buzzasr" / "ngram.safetensors").write_bytes(bytes(72))
    with pytest.raises(BuzzError, match=r"ngram\.safetensors is damaged"):
        TorchBackend.load(model_directory)


def test_missing_ctc_head_file_is_named(trained_run_directory, tmp_path):
    model_directory = shutil.copytree(trained_run_directory / "model", tmp_path / "model")
    shutil.rmtree(model_directory / "buzzasr")
    with pytest.raises(BuzzError, match="ctc-head"):
        TorchBackend.load(model_directory)


@pytest.fixture
def four_torch_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(previous_count)


def test_worker_pool_sets_the_thread_count_of_torch(four_torch_threads):
    with create_worker_pool(Hardware.detect("cpu")) as pool:
        torch.set_num_threads(1)
        assert pool.submit(torch.get_num_threads).result() == 4


def test_new_thread_does_not_inherit_the_thread_count_of_a_closed_worker_pool(four_torch_threads):
    with create_worker_pool(Hardware.detect("cpu")) as pool:
        pool.submit(torch.set_num_threads, 1).result()
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == 4
