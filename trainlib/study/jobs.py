"""Running members through joblib, so that neither a signal nor a dead worker loses the others."""

import math
import os
import pickle
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from trainlib.checkpoint.finding import storage_at
from trainlib.study.control import StopFile, attempt
from trainlib.study.grid import Member
from trainlib.study.member import Outcome, Plan
from trainlib.study.shared_plan import SharedPlan
from trainlib.study.worker import Origin, run_job, start_worker
from trainlib.training.signals import StopRequest

# What loky, Ray and Dask raise when they have lost a worker.
_DEATHS = (
    "TerminatedWorkerError",
    *("RayActorError", "OutOfMemoryError"),
    *("KilledWorker", "FutureCancelledError"),
)
# A backend that returns no generator gets so many members at a time for each of its workers.
_PER_WORKER = 4


class _Death(NamedTuple):
    """A worker's. No backend says which member it had, so all that may have begun are suspects."""

    error: Exception
    suspects: list[Member]


class Jobs:
    """Trains members, and calls `report` as each of them ends."""

    def __init__(self, plan: Plan, n_jobs: int, report: Callable[[Member, Outcome], None]) -> None:
        self._plan, self._shared = plan, SharedPlan(plan)
        self._n_jobs, self._report = n_jobs, report
        self._ended: set[str] = set()

    def run(self, members: Sequence[Member]) -> None:
        """After a death the suspects run half at a time, until one kills a worker on its own."""
        suspects: list[Member] = []
        while due := self._due(members):
            group = suspects[: math.ceil(len(suspects) / 2)] or due
            if (death := self._dispatch(group)) is None:
                suspects = suspects[len(group) :]
            elif suspects and len(group) == 1:
                self._end(group[0], Outcome.of_death(death.error))
                suspects = []
            else:
                suspects = death.suspects
        if (directory := self._plan.directory()) is not None:
            StopFile(directory, "").remove()

    def _due(self, members: Sequence[Member]) -> list[Member]:
        return [each for each in members if each.name not in self._ended]

    def _end(self, member: Member, outcome: Outcome) -> None:
        self._ended.add(member.name)
        self._report(member, outcome)

    def _dispatch(self, group: list[Member]) -> _Death | None:
        origin, stop = Origin(os.getpid(), uuid.uuid4().hex), StopRequest()
        backend, parallel = _backend_and_parallel(self._n_jobs, origin)
        with ExitStack() as stack, parallel:
            if (workers := backend.effective_n_jobs(self._n_jobs)) == 1:
                for member in group:
                    self._end(member, self._run_here(member))
                return None
            stack.enter_context(stop.listening())
            origin.scratch.mkdir()
            stack.callback(shutil.rmtree, origin.scratch, ignore_errors=True)
            at_once = len(group) if parallel.return_generator else _PER_WORKER * workers
            try:
                self._run_in_workers(parallel, group, at_once, origin, stop)
            except Exception as error:
                if not any(kind.__name__ in _DEATHS for kind in type(error).__mro__):
                    raise
                begun = workers if parallel.return_generator else at_once
                return _Death(error, self._due(group)[:begun])
            if stop.received:  # The signal is about to end this process, which then tidies nothing.
                backend.abort_everything(ensure_ready=False)
        return None

    def _run_in_workers(
        self, parallel: Any, group: list[Member], at_once: int, origin: Origin, stop: StopRequest
    ) -> None:
        """A signal, or an exception that ends the study, first lets each running member save."""
        from joblib import delayed

        stop_file = origin.stop_file(self._plan)
        endings: list[BaseException] = []

        def is_stopping() -> bool:
            return bool(stop.received or endings)

        try:
            with stop_file.polling(is_stopping, stop_file.set):
                for start in range(0, len(group), at_once):
                    due = takewhile(lambda _: not is_stopping(), range(start, len(group))[:at_once])
                    jobs = (delayed(run_job)(self._shared, origin, at, group[at]) for at in due)
                    for index, outcome in parallel(jobs):
                        if isinstance(outcome, BaseException):
                            endings.append(outcome)
                        elif outcome.result is not None or not is_stopping():
                            self._end(group[index], outcome)
        except BaseException:
            stop_file.set()  # Dask's workers would otherwise train on.
            if not endings:
                raise
        if is_stopping():
            stop_file.remove()
        if endings and not stop.received:
            raise endings[0]

    def _run_here(self, member: Member) -> Outcome:
        """A member that keeps killing the study's own process, at one place, goes to a worker."""
        import joblib

        device = self._plan.trainer_arguments.get("device")
        if (directory := self._plan.directory()) is None or not self._plan.can_resume:
            return self._plan.run(member, device)
        newest = str(max(storage_at(directory / member.name).names(), default=None))
        with attempt(directory, member.name, newest) as is_fatal:
            if is_fatal:
                threads, found = torch.get_num_threads(), []
                in_worker = joblib.parallel_config("loky", inner_max_num_threads=threads)
                with in_worker, suppress(pickle.PicklingError):
                    if joblib.effective_n_jobs(2) == 2:
                        Jobs(self._plan, 2, lambda _, outcome: found.append(outcome)).run([member])
                        return found[0]
            return self._plan.run(member, device)


def _backend_and_parallel(n_jobs: int, origin: Origin) -> tuple[Any, Any]:
    from joblib import parallel  # Here, because it is slow to import.

    backend, settings = parallel.get_active_backend()[0], {}
    if type(backend) is parallel.MultiprocessingBackend:  # It waits for ever for a dead worker.
        backend = parallel.LokyBackend(
            nesting_level=backend.nesting_level, **backend.backend_kwargs
        )
    if isinstance(backend, parallel.LokyBackend):
        own = [backend.backend_kwargs.get(key) for key in ("initializer", "initargs")]
        settings = {"initializer": start_worker, "initargs": (origin.pid, *own)}
    elif type(backend).__name__ == "DaskDistributedBackend":
        backend = _outliving_workers(backend)
    form = "generator_unordered" if backend.supports_return_generator else "list"
    # joblib itself limits each worker's threads to its share of the cores.
    return backend, parallel.Parallel(
        n_jobs, backend, return_as=form, batch_size=1, mmap_mode="c", **settings
    )


def _outliving_workers(dask: Any) -> Any:
    """A copy of joblib's Dask backend that goes on when a worker has died."""

    class Backend(type(dask)):  # type: ignore[misc]
        """Shares the state of the backend that the user has chosen."""

        def __init__(self) -> None:
            self.__dict__ = dict(vars(dask))

        def effective_n_jobs(self, n_jobs: int) -> int:
            """With one worker left, joblib would run the fatal member in this process."""
            return max(2, int(super().effective_n_jobs(n_jobs)))

        def submit(self, job: Any, callback: Callable[[BaseException], object]) -> Any:
            """joblib does not call back for a job that Dask has given up, and then hangs."""
            future = super().submit(job, callback)
            future.add_done_callback(lambda done: done.exception() and callback(done.exception()))
            return future

    return Backend()
