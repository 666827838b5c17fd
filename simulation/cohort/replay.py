"""Replaying a step from a CUDA graph, which spares the launch of each of its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_GRAPHS = 256


class Replay:
    """Calls a step on fixed tensors, one set for each shape of the arguments.

    On a GPU the step is captured once for each set. It must touch no tensors but its arguments and
    ones that outlive this object.
    """

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self.step, self.device = step, device
        self._known: dict[object, tuple[list[Tensor], Callable[[], None]]] = {}
        # Steps never overlap and return nothing, so their graphs can share their memory.
        self._memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def __call__(self, *arguments: Tensor, rehearsal: Tensor) -> None:
        """Take a step. With `rehearsal` as its first argument, the step must change nothing."""
        shapes = tuple((argument.shape, argument.dtype) for argument in arguments)
        if shapes not in self._known:
            if len(self._known) == _MOST_GRAPHS:
                self.step(*(argument.to(self.device) for argument in arguments))
                return
            fixed = [tensor.to(self.device, copy=True) for tensor in (rehearsal, *arguments[1:])]
            self._known[shapes] = fixed, self._capture(lambda: self.step(*fixed))
        tensors, run = self._known[shapes]
        for tensor, argument in zip(tensors, arguments, strict=True):
            tensor.copy_(argument, non_blocking=True)
        run()

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        if self._memory is None:
            step()
            return step
        # Libraries set themselves up on their first call, which cannot be captured.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory):
            step()
        return graph.replay
