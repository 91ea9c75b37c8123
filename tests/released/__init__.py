"""Holds the code to what a release wrote and promised. `record.py` says what the fixtures are."""
