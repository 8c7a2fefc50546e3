"""The steps of `detect` and `sanitize`."""
