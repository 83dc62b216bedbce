"""Error rates, confidence intervals and significance tests."""
