"""Makes `python -m raytrain_app` the same as the `raytrain` command."""

from raytrain_app.cli import main

main(prog_name="raytrain")
