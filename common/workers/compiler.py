"""Compiled functions that belong to one thread and never compile twice.

While PyTorch traces it sets a flag for the whole process, and a compiled function that another thread calls
meanwhile raises. So one thread owns all compiled code, warms it, and then forbids tracing.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

MAX_VARIANTS = 64  # of one function: a codec for each cache, say. Past its limit, torch would stop compiling.


class Compiler:
    def __init__(self, backend: str | None, fast_math: bool = False) -> None:
        """Without a backend, functions run as they are, still on one thread. `fast_math` takes the GPU's own exp."""
        self.backend = backend
        self.owner = threading.current_thread()
        self.options: dict[str, Any] | None = {"use_fast_math": True} if fast_math else None

    @classmethod
    def for_device(cls, device: torch.device, precision: str) -> "Compiler":
        if device.type == "cuda":
            return cls("inductor", fast_math=precision == "fp8")
        return cls(None)

    @property
    def compiles(self) -> bool:
        return self.backend is not None

    def __call__(self, function: Callable) -> Callable:
        if self.backend is not None:
            function = torch.compile(
                function, fullgraph=True, dynamic=False, backend=self.backend, options=self.options
            )

        def guarded(*arguments: Any, **options: Any) -> Any:
            self.require_owner()
            return function(*arguments, **options)

        return guarded

    def require_owner(self) -> None:
        caller = threading.current_thread()
        if caller is not self.owner:
            raise RuntimeError(
                f"The thread {caller.name} called code that belongs to the thread {self.owner.name}. PyTorch's "
                "compiler is not safe across threads: give each device a process of its own."
            )

    @contextmanager
    def warmed(self, warm_up: Callable[[], None]) -> Iterator[None]:
        """Runs `warm_up`, after which compiling anything is an error. Backward passes stay on this thread too."""
        with torch.autograd.set_multithreading_enabled(False):
            if not self.compiles:
                warm_up()
                yield
                return
            with torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS):
                warm_up()
            with torch.compiler.set_stance("fail_on_recompile"):
                yield
