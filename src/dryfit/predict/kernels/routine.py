"""The CUDA routines that stream through memory. Each reaches its own share of a GPU's rates."""

from enum import IntEnum, auto


class Routine(IntEnum):
    """Their names, in lower case, are keys of the fitted constants. "Last" means channels-last."""

    VECTORISED = 0
    """Every operand is dense and laid out alike, so a thread loads 16 bytes at a time."""
    CASTING = auto()
    """The same layout but mixed types, loaded an element at a time."""
    INDEXED = auto()
    """Broadcast or sliced operands: each address takes integer divisions."""
    TRANSPOSING = auto()
    """Operands whose fastest axes differ, so that most of each sector that is read goes unused."""
    CONCATENATION = auto()
    RANDOM = auto()
    GATHER = auto()
    ROW_REDUCTION = auto()
    COLUMN_REDUCTION = auto()
    WARP_SOFTMAX = auto()
    BLOCK_SOFTMAX = auto()
    LAYER_NORM = auto()
    GROUP_NORM = auto()
    BATCH_NORM = auto()
    BATCH_NORM_LAST = auto()
    FROZEN_NORM = auto()
    """Batch norm in evaluation."""
    FROZEN_NORM_LAST = auto()
    WINDOW = auto()
    WINDOW_LAST = auto()
    WINDOW_GRADIENT = auto()
    PLANE_LOOP = auto()
    """Interpolation, where a thread makes one pixel of every channel of every image in turn."""
    DEPTHWISE = auto()
    DEPTHWISE_LAST = auto()
    DEPTHWISE_GRADIENT = auto()
    DEPTHWISE_GRADIENT_LAST = auto()
    TORCH_DEPTHWISE = auto()
    """torch's own, where it does not call cuDNN."""
    TORCH_DEPTHWISE_GRADIENT = auto()
    NARROW_GROUPS = auto()
    """A grouped convolution done without matrix tiles."""
    RELAYOUT = auto()
    """cuDNN's conversion to channels-last and back."""
    GENERATED = auto()
    """By a compiler."""
    GENERATED_REDUCTION = auto()
    NUMERICAL = auto()
    PRODUCT = auto()
    """Only the traffic of a matrix product or of attention. Their arithmetic is costed by tiles."""
