"""--profile: a torch.profiler trace of a few updates, one file a rank."""

from collections.abc import Callable

from torch.profiler import ProfilerActivity, profile

from training.run_folder import RunFolder

SKIPPED, TRACED = 3, 3  # the first updates of a launch compile and allocate, so they are unlike the rest


class Profiler:
    def __init__(self, run: RunFolder, updates_left: int, note: Callable[[str], None]) -> None:
        self.path, self.note = run["profile"] / f"rank-{run.device.rank}.pt.trace.json", note
        self.activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if run.device.kind == "cuda" else [])]
        self.first = max(0, min(SKIPPED, updates_left - TRACED))
        self.updates_done = 0
        self.trace: profile | None = None

    def step(self) -> None:
        """Called before the launch's first update, and after each."""
        if self.updates_done == self.first:
            self.trace = profile(activities=self.activities, record_shapes=True)
            self.trace.start()
        elif self.updates_done == self.first + TRACED:
            self.stop()
        self.updates_done += 1

    def stop(self) -> None:
        trace, self.trace = self.trace, None
        if trace:
            try:
                trace.stop()
                self.path.parent.mkdir(parents=True, exist_ok=True)
                trace.export_chrome_trace(str(self.path))
                self.note(f"The trace is in {self.path.parent}; open it with Perfetto or chrome://tracing.")
            except Exception as error:  # a trace is not worth a run
                self.note(f"{self.path} was not written: {error}")
