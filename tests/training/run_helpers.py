"""Recipe inputs and run outputs that several test files share."""

from buzzasr.training.recipes import DatasetStatistics

DATASET_STATISTICS = DatasetStatistics(
    hidden_size=384,
    device_type="cpu",
    utterance_count=100,
    train_seconds=500,
    sentence_count=100,
    character_count=5000,
    alphabet_size=30,
    characters_per_token=2,
)


def read_tensor_files(run_directory):
    return [path.read_bytes() for path in sorted((run_directory / "model").rglob("*.safetensors"))]
