"""Attacks for drills and benchmarks. The pipeline never imports them."""
