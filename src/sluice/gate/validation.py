"""Running suites through Great Expectations, with nothing on disk and nothing sent anywhere."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import great_expectations as gx
from great_expectations.core import ExpectationSuiteValidationResult, RunIdentifier
from great_expectations.data_context import EphemeralDataContext
from great_expectations.data_context.data_context.context_factory import project_manager
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)

from sluice.gate.suites import Rule, Suite


@dataclass(frozen=True)
class Validation:
    suite: Suite
    result: ExpectationSuiteValidationResult

    def holds(self, rule: Rule) -> bool:
        """An expectation that raised, or that has no result, counts as failed."""
        results = [
            result
            for result in self.result.results
            if result.expectation_config and result.expectation_config.meta["rule"] == rule.name
        ]
        return len(results) == len(rule.expectations) and all(result.success for result in results)


def validate(suites: Sequence[Suite], *, run_id: str, started_at: datetime) -> list[Validation]:
    context = EphemeralDataContext(
        DataContextConfig(
            analytics_enabled=False,
            progress_bars=ProgressBarsConfig(globally=False),
            store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        )
    )
    project_manager.set_project(context)
    source = context.data_sources.add_pandas("sluice")
    validations = []
    for suite in suites:
        expectations = [
            expectation.copy(update={"meta": {"rule": rule.name}})
            for rule in suite.rules
            for expectation in rule.expectations
        ]
        definition = source.add_dataframe_asset(suite.name).add_batch_definition_whole_dataframe(suite.name)
        result = definition.get_batch({"dataframe": suite.table}).validate(
            gx.ExpectationSuite(suite.name, expectations)
        )
        # Data Docs try to read a run's name as a date, and crash on an id that ends like "-4492ad".
        # The word in front makes them give up at once.
        result.meta["run_id"] = RunIdentifier(f"run {run_id}", started_at)
        for each in result.results:  # Data Docs cannot show NumPy's numbers.
            each.result = json.loads(json.dumps(each.to_json_dict()["result"]))
        validations.append(Validation(suite, result))
    return validations
