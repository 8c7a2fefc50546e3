"""The steps of `init` and `trust`: from trusted images to a guard."""
