"""Times PyTorch's FlashAttention-2."""

import collections
import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from benchmarks.peers import RUNS, Problem, read_problems


def milliseconds(problem: Problem) -> float:
    """Kernel time, as for the JAX variants: no launch gaps, copies or memsets."""
    *inputs, cotangent = (
        torch.randn(problem.shape, dtype=torch.bfloat16, device="cuda")
        .transpose(1, 2)
        .requires_grad_(problem.backward and index < 3)
        for index in range(4)
    )

    def run() -> None:
        out = torch.nn.functional.scaled_dot_product_attention(
            *inputs, dropout_p=problem.rate, is_causal=problem.causal
        )
        if problem.backward:
            torch.autograd.grad(out, inputs, cotangent)

    run()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as session:
        for _ in range(RUNS):
            run()
        torch.cuda.synchronize()
    kernels = collections.defaultdict(list)
    for event in session.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.name.startswith("Mem"):
            kernels[event.name].append(event.time_range.elapsed_us() / 1e3)
    if not any("flash" in name for name in kernels):
        raise RuntimeError(f"the profile has no FlashAttention kernel, only {list(kernels)}")
    return sum(statistics.median(ms) * round(len(ms) / RUNS) for ms in kernels.values())


def main() -> None:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for problem in read_problems():
            print(milliseconds(problem), flush=True)


if __name__ == "__main__":
    main()
