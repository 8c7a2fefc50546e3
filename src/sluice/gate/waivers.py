"""The expectations that a person may overrule."""

from enum import StrEnum


class Waiver(StrEnum):
    """These are a matter of judgement. The others guard the store's integrity."""

    unreadable = "unreadable"
    labels = "labels"
    poisoned = "poisoned"
    trigger = "trigger"
    collision = "collision"
    loss = "loss"
