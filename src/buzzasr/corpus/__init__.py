"""Load, validate and split speech corpora and text corpora. This package does not import torch."""
