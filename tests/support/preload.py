"""What the fork server imports before it forks any rank, so that a rank starts in milliseconds."""

import gc
from importlib import import_module

MODULES = (
    "pytest",  # multiprocessing runs the main module's imports again in each new process.
    "numpy.ctypeslib",
    "numpy.ma",
    "torch._dynamo",
    "raytrain_app.engine.parallel.fsdp.fully_sharded",
    "tests.support.jobs",  # It imports the engine, the job resolver and the toy models.
    "tests.support.regrouping.worker",
)

for name in MODULES:
    import_module(name)
# Otherwise a rank's first garbage collection would walk all of these modules, and copy their pages.
gc.freeze()
