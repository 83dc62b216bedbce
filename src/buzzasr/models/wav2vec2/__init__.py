"""CTC encoders: w2v-BERT 2.0, wav2vec 2.0 (with XLS-R and MMS) and Omnilingual CTC."""

from buzzasr.models.base import register_model_family
from buzzasr.models.wav2vec2.conformer import Wav2Vec2BertEncoder
from buzzasr.models.wav2vec2.encoders import OmnilingualEncoder, Wav2Vec2Encoder
from buzzasr.models.wav2vec2.family import CtcEncoderFamily

register_model_family(CtcEncoderFamily(Wav2Vec2BertEncoder, "w2v-BERT", encoder_rate=5e-5))
register_model_family(CtcEncoderFamily(Wav2Vec2Encoder, "wav2vec 2.0", encoder_rate=1e-4))
register_model_family(CtcEncoderFamily(OmnilingualEncoder, "Omnilingual CTC", encoder_rate=2e-5))
