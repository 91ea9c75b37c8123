from raytrain_app.cli import main

main(prog_name="raytrain")
