"""Time the CTC beam search on one core, beside the encoder that feeds it. Times are CPU times."""

import time
from itertools import batched

from benchmark_data import compute_cer
from encoded_split import Split, create_parser, load_caching_driver

from buzzasr.audio import SAMPLE_RATE
from buzzasr.decoding.ctc_beam_search import CtcBeamSearch
from buzzasr.decoding.rescoring import NBEST_SIZE, generate_ctc_nbest

CONDITIONS = {"32 clips at a time, n-best lists": (32, NBEST_SIZE), "One clip at a time, the best text": (1, 1)}


def main() -> None:
    args = create_parser(__doc__).parse_args()
    split = Split.load(args.corpus, args.split)
    audio_seconds = sum(map(len, split.clips)) / SAMPLE_RATE
    backend = load_caching_driver(args.model, args.decoding).backend
    ctc = backend.ctc
    start_time = time.process_time()
    frames = ctc.compute_frames(backend.encode(split.clips))
    encoder_seconds = time.process_time() - start_time
    print("| Search | Times real time | Times the encoder's speed | CER |\n|---|---|---|---|")
    for name, (batch_size, nbest_size) in CONDITIONS.items():
        start_time = time.process_time()
        search = CtcBeamSearch(ctc.characters, ctc.lm, ctc.weights)
        batches = batched(frames, batch_size, strict=False)
        texts = [nbest[0] for batch in batches for nbest in generate_ctc_nbest(search, batch, nbest_size)]
        seconds = time.process_time() - start_time
        cer = compute_cer(split.references, texts, args.corpus.language)
        print(f"| {name} | {audio_seconds / seconds:.0f} | {encoder_seconds / seconds:.1f} | {cer:.1f} |")


if __name__ == "__main__":
    main()
