"""Prefect deployments: the schedule, the arrival trigger and the work pool."""
