"""The expectation suites that decide a promotion."""
