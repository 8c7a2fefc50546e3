"""Prefect tasks: thin wrappers that add retries, GPU slots and artifacts to the stages."""
