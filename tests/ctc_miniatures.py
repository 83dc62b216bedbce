"""Small random instances of transformers' CTC encoders, saved as the hub has them."""

import json

import torch

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
_CONVOLUTIONS = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_VOCABULARY = ["<pad>", "<s>", "</s>", "<unk>", "|", "a", "b", "c"]
_STABLE_LAYER_NORM = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}

NAMES = ("w2v-bert", "wav2vec2", "xls-r", "mms", "omnilingual")


def write_miniature(name, directory):
    """Save the model `name` with its processor, and return the transformers model and its feature extractor."""
    import transformers as tf
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    directory.mkdir(parents=True, exist_ok=True)
    vocabulary = {token: index for index, token in enumerate(_VOCABULARY)}
    extractor = tf.Wav2Vec2FeatureExtractor()
    processor = None
    if name == "w2v-bert":
        model = tf.Wav2Vec2BertModel(tf.Wav2Vec2BertConfig(**_LAYERS, output_hidden_size=32))
        extractor = tf.SeamlessM4TFeatureExtractor()
    elif name == "xls-r":
        model = tf.Wav2Vec2ForPreTraining(tf.Wav2Vec2Config(**_LAYERS, **_CONVOLUTIONS, **_STABLE_LAYER_NORM))
    elif name == "omnilingual":
        config = tf.OmniASRCTCConfig(audio_config=_LAYERS | _CONVOLUTIONS, vocab_size=len(vocabulary))
        model = tf.OmniASRForCTC(config)
        extractor = tf.OmniASRFeatureExtractor()
        vocabulary = {token.replace("|", " "): index for token, index in vocabulary.items()}
        tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "<unk>")))
        processor = tf.OmniASRCTCProcessor(extractor, tokenizer)
    else:
        options = _STABLE_LAYER_NORM | {"adapter_attn_dim": 4} if name == "mms" else {}
        model = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(vocab_size=len(vocabulary), **_LAYERS, **_CONVOLUTIONS, **options))
        vocabulary_path = directory / "vocab.json"
        vocabulary_path.write_text(json.dumps({"eng": vocabulary} if name == "mms" else vocabulary))
        tokenizer = tf.Wav2Vec2CTCTokenizer(vocabulary_path, target_lang="eng" if name == "mms" else None)
        processor = tf.Wav2Vec2Processor(extractor, tokenizer)
    with torch.no_grad():
        # The default initialisation leaves attention and the biases too weak for a test to notice them.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    (processor or extractor).save_pretrained(directory)
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return model.eval(), extractor
