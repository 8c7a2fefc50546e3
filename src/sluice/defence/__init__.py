"""Detectors and repairs. Tensors in, scores out; a higher score is always more suspicious."""
