"""Write the character n-gram model in the ARPA format, which KenLM, SRILM and Kaldi read."""

import math
from pathlib import Path

import numpy as np

from buzzasr.lm.entropy_pruning import list_order_ranges
from buzzasr.lm.ngram import LINE_START_STATE, ROOT_STATE, NgramLM

# By convention, the log probability of <s>, which is never predicted.
_START_LOG_PROB = -99


def write_arpa(lm: NgramLM, path: Path) -> None:
    """Each character is a token, and the space is `<space>`."""
    tokens = ["</s>", "<unk>", *map(_format_character, lm.alphabet.tolist())]
    contexts, symbols = np.divmod(lm.keys, len(lm.counts))
    log_probs = lm.log_probs.astype(np.float64) / math.log(10)
    backoffs = lm.backoffs.astype(np.float64) / math.log(10)
    orders = list_order_ranges(lm)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write("\\data\\\n")
        for order, states in enumerate(orders, 1):
            # One symbol is both the start and the end of a line, which are two unigrams here.
            extra_count = 1 if order == 1 else 0
            file.write(f"ngram {order}={states.stop - states.start + extra_count}\n")
        prefixes = {ROOT_STATE: ""}
        for order, states in enumerate(orders, 1):
            file.write(f"\n\\{order}-grams:\n")
            context_prefixes = prefixes
            prefixes = {}
            columns = (values[states].tolist() for values in (contexts, symbols, log_probs, backoffs))
            for state, (context, symbol, log_prob, backoff) in enumerate(zip(*columns, strict=True), states.start):
                ngram = context_prefixes[context] + tokens[symbol]
                if state == LINE_START_STATE:
                    file.write(f"{log_prob:.5f}\t{ngram}\n")
                    ngram = "<s>"
                    log_prob = _START_LOG_PROB
                prefixes[state] = f"{ngram} "
                file.write(f"{log_prob:.5f}\t{ngram}\t{backoff:.5f}\n" if backoff else f"{log_prob:.5f}\t{ngram}\n")
        file.write("\n\\end\\\n")


def _format_character(code_point: int) -> str:
    """Readers split lines at any whitespace."""
    character = chr(code_point)
    if character == " ":
        return "<space>"
    return f"<U+{code_point:04X}>" if character.isspace() else character
