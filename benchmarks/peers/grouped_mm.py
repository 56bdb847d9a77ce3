"""Times a layer of SwiGLU experts in PyTorch, under `torch.compile`, with `torch._grouped_mm`.

The arguments are the layer's sizes. It compiles and prints a line. Then it prints a line of
milliseconds for each line that it reads, which holds the number of popular experts.
"""

import contextlib
import math
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.peers import RUNS


class Moved(torch.autograd.Function):  # type: ignore[misc]
    """A permutation of rows, whose gradient is a gather too, and not the slower scatter."""

    @staticmethod
    def forward(context: Any, x: Tensor, sources: Tensor, back: Tensor) -> Tensor:
        context.save_for_backward(back)
        return x[sources]

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy[context.saved_tensors[0]], None, None


def layer(k: int, x: Tensor, router: Tensor, both: Tensor, down: Tensor, skew: Tensor) -> Tensor:
    """As in Transformers, a kernel is (experts, outputs, inputs), and `both` is gate and up."""
    best, experts = torch.topk((x @ router).float() + skew, k)
    experts, order = torch.sort(experts.flatten().int(), stable=True)
    places = torch.arange(len(order), device=x.device)
    back = torch.empty_like(order).scatter(0, order, places)
    ends = torch.searchsorted(experts, places[: len(down)].int(), right=True, out_int32=True)

    rows = Moved.apply(x[:, None].expand(-1, k, -1).flatten(0, 1), order, back)
    gate, up = torch._grouped_mm(rows, both.transpose(1, 2), offs=ends).chunk(2, 1)
    hidden = torch.nn.functional.silu(gate) * up
    outputs = torch._grouped_mm(hidden, down.transpose(1, 2), offs=ends)
    each = Moved.apply(outputs, back, order).view(len(x), k, -1)
    return (each * best.softmax(1)[..., None]).sum(1).to(x.dtype)


def passes(function: Callable[..., Tensor], shape: list[int], popular: int) -> Callable[[], Any]:
    """Both passes, on data that is drawn as the suite's is."""
    tokens, width, hidden, experts, k = shape

    def normal(*sizes: int, terms: int = 1) -> Tensor:
        return torch.randn(sizes, dtype=torch.bfloat16).div_(math.sqrt(terms))

    x, dy = normal(tokens, width), normal(tokens, width)
    router = normal(width, experts, terms=width)
    both = normal(experts, 2 * hidden, width, terms=width)
    down = normal(experts, width, hidden, terms=hidden)
    sign = torch.where(torch.arange(tokens) % 2 == 1, -100.0, 100.0)[:, None]
    skew = sign * (torch.arange(experts) < popular)
    varied = [array.requires_grad_() for array in (x, router, both, down)]
    return lambda: torch.autograd.grad(function(k, *varied, skew), varied, dy)


def milliseconds(function: Callable[..., Tensor], shape: list[int], popular: int) -> float:
    """Kernel time, as for the JAX variants: no launch gaps, copies or memsets."""
    with torch.device("cuda"):
        run = passes(function, shape, popular)
    run()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as session:
        for _ in range(RUNS):
            run()
        torch.cuda.synchronize()
    kernels = [
        event.time_range
        for event in session.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
        and not (event.is_user_annotation or event.name.startswith("Mem"))
    ]
    if not kernels or len(kernels) % RUNS:
        raise RuntimeError(f"the profile of {RUNS} runs has {len(kernels)} kernels")
    times = [span.elapsed_us() / 1e3 for span in sorted(kernels, key=lambda span: span.start)]
    each = len(times) // RUNS
    return statistics.median(sum(times[i : i + each]) for i in range(0, len(times), each))


def main() -> None:
    shape = [int(size) for size in sys.argv[1:]]
    answers, sys.stdout = sys.stdout, sys.stderr
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    # Other layers compile beside this one. If they leave no room, its first timing compiles it.
    with contextlib.suppress(torch.OutOfMemoryError):
        milliseconds(compiled, shape, 0)
    torch.cuda.empty_cache()
    print("compiled", file=answers, flush=True)
    for line in sys.stdin:
        ms = milliseconds(compiled, shape, int(line))
        torch.cuda.empty_cache()
        print(ms, file=answers, flush=True)


if __name__ == "__main__":
    main()
