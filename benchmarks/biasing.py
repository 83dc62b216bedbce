"""Measure what hotwords gain on words that training never saw, what they cost the others, and what --text gains.

The model must have been trained on the corpus's train split, and on its text.txt* if it has one. Each list of
hotwords is filled up with distractors: words that occur once in the training data, and never in the scored split.
"""

import random
import tempfile
from collections import Counter
from itertools import chain
from pathlib import Path

from benchmark_data import compute_cer
from encoded_split import Split, create_parser, load_caching_driver
from rapidfuzz.distance import Levenshtein

from buzzasr.corpus.loading import load_corpus
from buzzasr.corpus.text import interleave_lines
from buzzasr.text.normalization import TextNormalizer, strip_punctuation


def count_errors(references: list[str], hypotheses: list[str], targets: set[str]) -> dict[str, int]:
    """Split the errors of normalised texts between the `targets` and the other words, which get all insertions."""
    counts = Counter()
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        words = reference.split()
        for edit in Levenshtein.editops(words, hypothesis.split()):
            is_target = edit.tag != "insert" and words[edit.src_pos] in targets
            counts["Misses" if is_target else "Other words' errors"] += 1
        letters = hypothesis.replace(" ", "")
        for word in targets.intersection(words):
            counts["Misses, spaces ignored"] += max(0, words.count(word) - letters.count(word))
        word_by_letter = [word for word in words for _ in word]
        for edit in Levenshtein.editops("".join(words), letters):
            if edit.tag == "insert" or word_by_letter[edit.src_pos] not in targets:
                counts["Other words' letter errors"] += 1
    names = ("Misses", "Misses, spaces ignored", "Other words' errors", "Other words' letter errors")
    return {name: counts[name] for name in names}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--list-size", type=int, default=500, help="at most half of it are unseen words")
    parser.add_argument("--no-text", action="store_true", help="measure only hotwords")
    args = parser.parse_args()
    corpus = load_corpus(args.corpus.directory, args.corpus.language)
    split = Split.load(args.corpus, args.split)
    driver = load_caching_driver(args.model, args.decoding)
    normalizer = TextNormalizer(args.corpus.language)
    references = list(map(normalizer, split.references))

    transcripts = (row.text for row in corpus.splits["train"])
    text_lines = interleave_lines(sorted(args.corpus.directory.glob("text.txt*")))
    training_counts = Counter(normalizer(" ".join(chain(transcripts, text_lines))).split())
    spoken_words = " ".join(references).split()
    # A user would list a word as it is written, with its capitals.
    spellings = {normalizer(word): word for word in strip_punctuation(" ".join(split.references)).split()}
    alphabet = set(driver.backend.ctc.characters)
    rng = random.Random(0)

    def sample_words(words: set[str], count: int) -> list[str]:
        writable_words = sorted(filter(alphabet.issuperset, words))
        return rng.sample(writable_words, min(count, len(writable_words)))

    targets = set(sample_words(set(spoken_words) - training_counts.keys(), args.list_size // 2))
    rare_words = {word for word, count in training_counts.items() if count == 1}
    distractors = sample_words(rare_words - set(spoken_words), args.list_size)
    hotwords = [*(spellings.get(word, word) for word in sorted(targets)), *distractors[len(targets) :]]
    drivers = {
        "No context": driver,
        f"{len(targets)} unseen words among {len(hotwords)}": driver.with_context(hotwords),
        f"{len(distractors)} distractors": driver.with_context(distractors),
    }
    if not args.no_text:
        other_split = "dev" if args.split == "test" else "test"
        other_lines = [row.text for row in corpus.splits[other_split] if row.text not in split.references]
        for name, lines in (("only", other_lines), (f"and of {args.split}", other_lines + split.references)):
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, "domain.txt")
                path.write_text("\n".join(lines), "utf-8")
                drivers[f"Text of {other_split} {name}"] = driver.with_context(text=path)

    print(f"{sum(word in targets for word in spoken_words)} of {len(spoken_words)} spoken words are listed.\n")
    for index, (name, biased_driver) in enumerate(drivers.items()):
        hypotheses = split.decode_texts(biased_driver)
        row = count_errors(references, list(map(normalizer, hypotheses)), targets)
        row["CER"] = f"{compute_cer(references, hypotheses, args.corpus.language):.1f}"
        if index == 0:
            print(f"| Context | {' | '.join(row)} |\n{'|---' * (1 + len(row))}|")
        print(f"| {name} | {' | '.join(map(str, row.values()))} |", flush=True)


if __name__ == "__main__":
    main()
