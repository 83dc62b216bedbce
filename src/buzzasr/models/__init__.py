"""Speech recognition models in torch: the interfaces in `base`, and one subpackage for each model family."""
