"""The backbone, the head on top of it, and their evaluation."""
