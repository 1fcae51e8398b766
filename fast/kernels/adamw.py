"""AdamW in one pass over memory, which also clips, refreshes the working weights and clears the gradient."""

import triton
import triton.language as tl


@triton.jit
def adamw_kernel(
    weights: tl.tensor, gradients: tl.tensor, means: tl.tensor, squares: tl.tensor, working: tl.tensor,
    gradient_scale: float, rate: float, decay: float, beta1: float, beta2: float,
    correction1: float, correction2: float, epsilon: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gradient = tl.load(gradients + at) * gradient_scale
    mean = beta1 * tl.load(means + at) + (1 - beta1) * gradient
    square = beta2 * tl.load(squares + at) + (1 - beta2) * gradient * gradient
    weight = tl.load(weights + at) * (1 - rate * decay)
    weight -= rate / correction1 * mean / (tl.sqrt(square / correction2) + epsilon)
    tl.store(means + at, mean)
    tl.store(squares + at, square)
    tl.store(weights + at, weight)
    tl.store(working + at, weight)
    tl.store(gradients + at, tl.zeros_like(gradient))
