"""Matrix products, by whichever of torch's two CPU libraries is faster for their size.

`torch.mm` goes to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it everywhere,
in the same precision, but takes longer to start and has no batched form in torch.
"""

import torch
from torch import Tensor

_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LEAST_MULTIPLICATIONS = 1 << 21


def is_large(left: Tensor, right: Tensor) -> bool:
    """Whether one product of such matrices is worth a call to oneDNN."""
    size = left.shape[-2] * left.shape[-1] * right.shape[-1]
    return _ONEDNN and size >= _LEAST_MULTIPLICATIONS and left.dtype is torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for two matrices or two stacks of them."""
    if not is_large(left, right):
        return left @ right
    if left.ndim == 3:
        return torch.stack([product(*pair) for pair in zip(left, right, strict=True)])
    # With any other strides, oneDNN falls back to a reference loop.
    dense = right if right.is_contiguous() or right.T.is_contiguous() else right.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, dense.T, None, "none", [], "")
    return result
