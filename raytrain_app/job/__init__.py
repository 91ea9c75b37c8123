"""Joins a job to its task and its data, without Ray.

`resolver.resolve(job)` prepares the sources and fills in every default. The result is a frozen `resolved.ResolvedJob`,
which is all that a worker needs to build the task and load its batches. `defaults` holds the choices that depend on the
model, and `policy_defaults` those of a new policy. `idle_settings` warns of the keys that have no effect. `identity`
says which parts of a resolved job must stay the same when a run resumes.
"""
