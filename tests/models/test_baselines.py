"""wav2vec 2.0 with its real weights, and the other architectures as small random instances of their real classes."""

import json

import pytest
import torch
import transformers as tf
from helpers import read_demo_clips, read_rows, write_corpus
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

import buzzasr
from buzzasr.errors import UnsupportedLanguageError
from buzzasr.inference.driver import DecodingDriver

WAV2VEC2 = "facebook/wav2vec2-base-960h"
LAYER_CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CONVOLUTION_CONFIG = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
TEXT_CONFIG = LAYER_CONFIG | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 32, "tie_word_embeddings": False}


def create_tokenizer(*special_tokens, **named_tokens):
    words = ["<s>", "<pad>", "</s>", "<unk>", *special_tokens]
    words += [f"w{index}" for index in range(32 - len(words))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.add_special_tokens(list(special_tokens))
    standard_tokens = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named_tokens, padding_side="left", **standard_tokens
    )


def create_chat_template(audio_tokens):
    return (
        "{% for m in messages %}{% for c in m.content %}{% if c.type == 'audio' %}"
        + audio_tokens
        + "{% elif c.type == 'language' %}"
        "<|lang:{{ c.language }}|><s>{% else %}{{ c.text }}{% endif %}{% endfor %}{% endfor %}"
    )


def create_mms(directory):
    vocabularies = {
        code: {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4}
        | {letter: index for index, letter in enumerate(letters, 5)}
        for code, letters in {"eng": "abc", "deu": "äöüßxyz"}.items()
    }
    (directory / "vocab.json").write_text(json.dumps(vocabularies))
    for code, vocabulary in reversed(vocabularies.items()):
        model = tf.Wav2Vec2ForCTC(
            tf.Wav2Vec2Config(
                vocab_size=len(vocabulary),
                adapter_attn_dim=4,
                do_stable_layer_norm=True,
                **LAYER_CONFIG,
                **CONVOLUTION_CONFIG,
            )
        )
        adapter_weights = {name: tensor.detach() for name, tensor in model._get_adapters().items()}
        save_file(adapter_weights, directory / f"adapter.{code}.safetensors")
    return model, tf.Wav2Vec2Processor(
        tf.Wav2Vec2FeatureExtractor(), tf.Wav2Vec2CTCTokenizer(directory / "vocab.json", target_lang="eng")
    )


def create_omnilingual(_):
    config = tf.OmniASRConfig(audio_config=LAYER_CONFIG | CONVOLUTION_CONFIG, text_config=TEXT_CONFIG, audio_token_id=4)
    tokenizer = create_tokenizer("<extra_id_1>", "<|lang:deu_latn|>")
    return tf.OmniASRForConditionalGeneration(config), tf.OmniASRProcessor(
        tf.OmniASRFeatureExtractor(), tokenizer, create_chat_template("<extra_id_1>")
    )


def create_omnilingual_ctc(_):
    config = tf.OmniASRCTCConfig(audio_config=LAYER_CONFIG | CONVOLUTION_CONFIG, vocab_size=32)
    return tf.OmniASRForCTC(config), tf.OmniASRCTCProcessor(tf.OmniASRFeatureExtractor(), create_tokenizer())


def create_qwen(_):
    audio_config = {
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 16,
        "d_model": 16,
        "output_dim": 16,
        "downsample_hidden_size": 4,
    }
    config = tf.Qwen3ASRConfig(
        audio_config=audio_config,
        text_config=TEXT_CONFIG,
        audio_token_id=4,
        pad_token_id=1,
        eos_token_id=2,
        tie_word_embeddings=False,
    )
    tokenizer = create_tokenizer("<a>", "<b>", "<e>", audio_token="<a>", audio_bos_token="<b>", audio_eos_token="<e>")
    return tf.Qwen3ASRForConditionalGeneration(config), tf.Qwen3ASRProcessor(
        tf.Qwen3ASRFeatureExtractor(), tokenizer, create_chat_template("<b><a><e>")
    )


def create_cohere(_):
    config = tf.CohereAsrConfig(
        encoder_config=LAYER_CONFIG | {"subsampling_conv_channels": 4},
        vocab_size=32,
        decoder_start_token_id=4,
        **LAYER_CONFIG,
    )
    return tf.CohereAsrForConditionalGeneration(config), tf.CohereAsrProcessor(
        tf.CohereAsrFeatureExtractor(), create_tokenizer("▁", "<|de|>")
    )


def save_baseline(create_baseline, directory):
    torch.manual_seed(0)
    for component in create_baseline(directory):
        component.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    "create_baseline", [create_mms, create_omnilingual, create_omnilingual_ctc, create_qwen, create_cohere]
)
def test_baseline_is_evaluated_in_a_supported_language(create_baseline, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("buzzasr.models.baselines._MAX_NEW_TOKENS", 5)
    save_baseline(create_baseline, tmp_path)
    rows = read_rows(buzzasr.evaluate(tmp_path, corpus, language="German", out=tmp_path / "results.jsonl").results)
    expected_characters = set("äöüßxyz" if create_baseline is create_mms else "w")
    assert len(rows) == 2
    assert all(set(row["hypothesis"]) & expected_characters for row in rows)


@pytest.mark.parametrize("create_baseline", [create_mms, create_omnilingual, create_qwen, create_cohere])
def test_baseline_rejects_an_unsupported_language(create_baseline, corpus, tmp_path):
    with pytest.raises(UnsupportedLanguageError, match="does not support Georgian"):
        buzzasr.evaluate(save_baseline(create_baseline, tmp_path), corpus, language="ka")


def test_ctc_baseline_without_a_model_card_accepts_any_language(tmp_path):
    driver = DecodingDriver.load(save_baseline(create_omnilingual_ctc, tmp_path), allow_baselines=True)
    assert driver.backend.get_language_token("ka") == "kat"


def test_baseline_rejects_beam_search(tmp_path):
    with pytest.raises(buzzasr.BuzzError, match="Leave out --decoding"):
        DecodingDriver.load(save_baseline(create_mms, tmp_path), "beam", allow_baselines=True)


@pytest.mark.network
@pytest.mark.slow
def test_wav2vec2_matches_the_transformers_pipeline(tmp_path):
    result = buzzasr.evaluate(WAV2VEC2, write_corpus(tmp_path, test=3), language="en", out=tmp_path / "results.jsonl")
    expected = tf.pipeline("automatic-speech-recognition", WAV2VEC2, device="cpu")(read_demo_clips("test", 3))
    assert [row["hypothesis"] for row in read_rows(result.results)] == [output["text"] for output in expected]


@pytest.mark.network
def test_wav2vec2_rejects_a_language_that_its_model_card_lacks(corpus):
    with pytest.raises(UnsupportedLanguageError):
        buzzasr.evaluate(WAV2VEC2, corpus, language="ka")
