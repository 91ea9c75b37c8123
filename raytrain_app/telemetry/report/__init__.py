"""Renders report.html, one self-contained page about a run, from the files in the run's folder.

Start at `page.render`, which fills in the template page.html. `history` reads the metrics and incidents for it.
`charts` draws the curves, and `policy_charts` draws a policy's action chunks and the demo's arms.
Every image is embedded as a data URI, so the page needs no other file.
"""
