"""The device's one stream: a queue of work that runs only when the host waits for it."""

import collections
import contextlib
import warnings

import torch
from torch.utils._python_dispatch import _disable_current_modes


class Stream:
    def __init__(self):
        self.sync_debug_mode = "default"
        self.waits = []  # The cause of each wait for the whole stream.
        self._queue = collections.deque()
        self._finished = 0  # How many pieces of work have run.
        self._capturing_graph = None

    @property
    def is_capturing(self):
        return self._capturing_graph is not None

    def enqueue(self, work):
        """`work` is a function of no arguments."""
        if self.is_capturing:
            self._capturing_graph.work.append(work)
        else:
            self._queue.append(work)

    def wait(self, cause):
        """The host waits for all queued work. torch reports this under its sync debug mode."""
        if self.is_capturing:
            raise RuntimeError(f"{cause} is not permitted while the stream is capturing")
        self.waits.append(cause)
        message = f"called a synchronizing CUDA operation: {cause}"
        if self.sync_debug_mode == "error":
            raise RuntimeError(message)
        if self.sync_debug_mode == "warn":
            warnings.warn(message, stacklevel=2)
        self.record_event().synchronize()

    def record_event(self):
        return Event(self, self._finished + len(self._queue))

    def wait_stream(self, other):
        """There is only one stream, so its work is already in order."""

    def has_reached(self, position):
        return self._finished >= position

    def run_until(self, position):
        with _disable_current_modes(), torch.no_grad():
            while not self.has_reached(position):
                work = self._queue.popleft()
                self._finished += 1
                work()

    @contextlib.contextmanager
    def capture(self, graph):
        """In the block, work is recorded in `graph` and is not run."""
        self.record_event().synchronize()
        self._capturing_graph = graph
        try:
            yield
        finally:
            self._capturing_graph = None


class Event:
    """A position in the stream. As on a GPU, the sync debug mode allows a wait for one."""

    def __init__(self, stream, position):
        self._stream = stream
        self._position = position

    def query(self):
        return self._stream.has_reached(self._position)

    def synchronize(self):
        self._stream.run_until(self._position)


class Graph:
    """Captured work. Each replay reads and writes the same tensors."""

    def __init__(self):
        self.work = []

    def replay(self):
        for work in self.work:
            STREAM.enqueue(work)


STREAM = Stream()
