"""Fine-tuning: the set-up stages, the recipes, and the one training loop. train.py is the entry point."""
