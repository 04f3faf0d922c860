"""What a manifest says of each kernel call. Nothing here needs TVM."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """One call that the compiled `main` makes."""

    symbol: str
    """The function's name. Identical layers share one."""
    layers: tuple[str, ...]
    """The module paths of the fused ops; the first is that of the main op."""
    ops: tuple[str, ...]
    kernel: str
    """The kernel that was chosen, in a few words."""
    multiply_adds: int = 0
    phase: int = 0
    """In a model with state, the number of the function that makes it."""
