"""Benchmarks beside other engines. Run them on an idle machine."""
