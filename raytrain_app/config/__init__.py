"""Turns what the user wrote into a validated job. Start with `schema`, which declares every key.

`jobfile.read_job` takes a file or a dict through four steps:

1. `yamltext` parses the YAML, and leaves each unquoted scalar as text.
2. `jobfile` applies the overrides.
3. `coercion` gives each unquoted scalar the type that its key wants.
4. pydantic validates the result against `schema`, and `messages` rewords its errors.

A job can name the user's own code. `references` imports it, and `live` holds the Python objects that were passed in
place of a name.

Two modules serve the later stages. `resolved` is the schema of a job whose defaults have been filled in, and
`fingerprint` compares a job with the one that a run or a sweep stored.
"""

# Users' tasks may import this from here, its released path.
from raytrain_app.config.schema import TaskSettings

__all__ = ["TaskSettings"]
