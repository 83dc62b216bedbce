"""Sweeps of many runs from one plan, on a process pool or a Ray cluster, and hyperparameter search."""
