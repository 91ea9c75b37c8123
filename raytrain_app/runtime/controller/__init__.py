"""Code that runs in Ray Train's controller actor. None of it imports torch there, which would slow every start.

`rendezvous` has the workers form their process group. `callbacks` passes on what the controller sees: it tells the
monitor when all ranks have reported, and the control actor when a worker has failed.
"""
