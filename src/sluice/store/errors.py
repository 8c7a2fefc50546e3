"""What can go wrong with a store. No message carries credentials or an endpoint's address."""

from sluice.errors import InputError, SluiceError


class StoreError(SluiceError):
    """The store could not be read or written. Trying again later may help."""


class MissingObject(StoreError):
    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key

    def __str__(self) -> str:
        return f"{self.key} is missing from the store. `sluice verify` lists all that is missing."


class DamagedObject(StoreError):
    def __init__(self, key: str, problem: str = "its hash is not the recorded one") -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key} is damaged or was altered: {self.problem}. `sluice verify` lists all damage."


class LostRace(StoreError):
    """Another writer made the next version first. Ours was not made, and can be tried on top of theirs."""


class CommitUnknown(StoreError):
    """The pointer may or may not have moved. Nothing must be deleted; the ledger will tell the next run."""


class UnsupportedStore(InputError):
    """The store has a newer format, or its server cannot keep two writers apart."""
