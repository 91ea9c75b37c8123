"""Tests on real Ray.

A start of Ray Train takes ten seconds or more, so these tests make as few as they can. A test that needs only the
engine belongs on gloo ranks (`tests.support.jobs.run_engine`). A test that needs a cluster takes the `cluster` fixture.
Where one run can answer several questions, a fixture makes the run and a small test asks each question.
"""
