"""Uses the run's folder while its storage may be failing."""

from collections.abc import Callable
from typing import TypeVar

from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.utils.outage import describe_failure, timeout_error, wait_for_storage

T = TypeVar("T")


class StorageAccess:
    """`check_storage` is called before each file is written, and may raise OSError."""

    def __init__(self, io: TrainerIO, timeout_s: float, check_storage: Callable[[], None]) -> None:
        self.timeout_s = timeout_s
        self._io = io
        self._check_storage = check_storage
        # A write would make the run's folder anew if it had been renamed. This file shows that it is there.
        run_file = io.folder / "run.json" if io.folder and io.folder.is_local else None
        self._run_file = run_file if run_file and run_file.is_file() else None

    def report(self, cause: str | None) -> None:
        self._io.report_storage(cause)

    def check_writable(self, check_wanted: Callable[[], None] = lambda: None) -> None:
        check_wanted()
        self._check_storage()
        self._check_folder()

    def retry(self, use: Callable[[], T], action: str = "read the checkpoints") -> T:
        """Returns the result of `use`, and waits for storage that is failing. `action` completes "Cannot ..."."""
        causes: list[str] = []
        action = f"{action} in {self._io.folder}"

        def use_if_there() -> T:
            self._check_folder()
            try:
                return use()
            finally:
                # If the folder has gone meanwhile, `use` has taken whole checkpoints for damaged or missing ones.
                self._check_folder()

        def report(error: OSError) -> None:
            if not causes:
                causes.append(describe_failure(action, error))
                self.report(causes[0])

        try:
            result = wait_for_storage(use_if_there, timeout_s=self.timeout_s, on_error=report)
        except OSError as error:
            raise timeout_error(describe_failure(action, error), self.timeout_s) from None
        if causes:
            self.report(None)
        return result

    def _check_folder(self) -> None:
        if self._run_file is not None and not self._run_file.is_file():
            raise FileNotFoundError(f"{self._run_file} is gone, so the folder has been renamed, deleted or unmounted")
