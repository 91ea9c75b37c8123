"""The dry run of `raytrain check`: the real trainer takes a few steps on two ranks, in a temporary folder.

Start at `driver`, which lists the stages and runs in the command's own process.

- `ranks` starts the ranks' processes, calls functions in them under a deadline, and ends them.
- `stages` holds those functions. `exports` compares the export with the trained model.
- `batches` chooses the few batches that stand for the whole run, and `placement` chooses the devices.
- `estimate` gives each worker's memory, and `parameters` describes the optimiser's groups.
- `failures` turns a traceback, a crash or a hang into a message that names the user's own code.
"""
