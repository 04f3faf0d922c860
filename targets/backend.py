"""What a target gives to the pipeline: it says what it can fuse, plans each kernel, and then writes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from tvm import tirx
from tvm.target import Target

from bridge.relay_ops.ir.graph import Node
from bridge.relay_ops.traits import Trait
from bridge.targets.kernel.checks import Check
from bridge.targets.kernel.group import Group
from bridge.targets.kernel.patterns import Pattern, is_elementwise, pattern_of
from bridge.targets.kernel.problems import splits_along_axes
from bridge.targets.kernel.search_space import AnyTiling, SearchSpace, summary
from bridge.targets.kernel.terms import Term, is_gathered
from bridge.targets.kernel.writer import Kernel, KernelWriter


@dataclass(frozen=True)
class Plan:
    """Every decision about one kernel. Writing it makes no more."""

    group: Group
    pattern: Pattern = Pattern.ELEMENTWISE
    space: SearchSpace[Any] | None = None
    """The choices, for a kernel that has any."""
    tiling: AnyTiling | None = None
    """The one that is taken."""

    def __str__(self) -> str:
        choices = f"; {summary(self.space.problem)}; {summary(self.tiling)}" if self.space else ""
        return f"{self.group}; {self.pattern.name.lower()}{choices}"


@dataclass(frozen=True)
class DeviceCode:
    """Some kernels for a card. Only the source is there if it could not be compiled."""

    source: str
    kernels: tuple[str, ...]
    options: tuple[str, ...]
    """What the source must be compiled with."""
    cubin: bytes = b""
    ptx: bytes = b""
    log: str = ""
    """The assembler's, with each kernel's registers and spills."""


Assemble = Callable[[str, Sequence[str]], DeviceCode]
"""Takes generated source, and the names of its kernels."""


class Backend(ABC):
    """An op that a backend neither anchors nor inlines is lowered by TVM, and then given to `schedule`."""

    wants_channels_last: ClassVar[bool] = False
    wants_2d_convolutions: ClassVar[bool] = False
    wants_short_gates: ClassVar[bool] = False
    wants_half_products = False
    is_tunable: ClassVar[bool] = False
    runs_loops: ClassVar[bool] = True
    """Whether TVM's loops can run a recurrent layer that has no kernel. If not, its steps are unrolled."""
    rank: tuple[int, ...] = ()
    """Of an artifact's targets that a machine can run, it takes the one that ranks highest."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def anchors(self, node: Node) -> bool:
        """Whether there is a kernel for this op."""
        return False

    def inlines(self, node: Node) -> bool:
        """Whether this is a view or an elementwise op that any of the kernels can do along the way."""
        return False

    def reads(self, anchor: Node, position: int, operand: Term) -> bool:
        """Whether the anchor's kernel should compute this input itself. It must take a whole tensor."""
        return False

    def writes(self, pattern: Pattern) -> bool:
        """Whether there is such a kernel, and so a reason to bring ops into its form."""
        return False

    def plan(self, group: Group) -> Plan:
        return Plan(group)

    @abstractmethod
    def write(self, plan: Plan) -> Kernel: ...

    @abstractmethod
    def schedule(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        """Make TVM's own loops for an op fit to run on the target."""

    @abstractmethod
    def index_check(self, indices: Node, check: Check) -> tirx.PrimFunc:
        """A function that copies indices. If one is out of range the call fails, and nothing reads it."""

    @abstractmethod
    def put(self, operands: Sequence[Node], axis: int) -> tirx.PrimFunc:
        """The function for `qnn.PutInPlace`."""

    @abstractmethod
    def sort(self, node: Node) -> tirx.PrimFunc:
        """The function for `sort`, `argsort` or `topk`."""

    def generating_code(self) -> AbstractContextManager[Assemble | None]:
        """Holds while TVM's code generator runs. A backend for a device gives its assembler."""
        return nullcontext()


AnyWriter = TypeVar("AnyWriter", bound=KernelWriter[Any, Any])


class KernelBackend(Backend, Generic[AnyWriter]):
    """A backend with kernels of our own. Each function that writes one returns its description."""

    wants_channels_last = True
    is_tunable = True
    kernels: Mapping[Pattern, Callable[[AnyWriter, Node], str]]
    """For the anchors other than products."""

    @abstractmethod
    def writer(self, group: Group) -> AnyWriter: ...

    @abstractmethod
    def write_elementwise(self, writer: AnyWriter) -> str: ...

    @abstractmethod
    def product_reads(self, product: Node, position: int, operand: Term) -> bool: ...

    @abstractmethod
    def search_space(self, product: Node, group: Group) -> SearchSpace[Any] | None:
        """None if the product gets a kernel that has no choices."""

    @abstractmethod
    def write_product(self, writer: AnyWriter, product: Node, plan: Plan) -> str: ...

    def anchors(self, node: Node) -> bool:
        return pattern_of(node) in (Pattern.PRODUCT, *self.kernels)

    def inlines(self, node: Node) -> bool:
        return node.size != 0 if node.has(Trait.STRIDED) else is_elementwise(node)

    def reads(self, anchor: Node, position: int, operand: Term) -> bool:
        if not anchor.has(Trait.PRODUCT):
            return not is_gathered(operand)
        shape = anchor.inputs[position].shape
        return splits_along_axes(operand, shape) and self.product_reads(anchor, position, operand)

    def writes(self, pattern: Pattern) -> bool:
        return pattern in self.kernels

    def plan(self, group: Group) -> Plan:
        if group.before:
            return Plan(group, Pattern.ATTENTION)
        if group.anchor is None or (pattern := pattern_of(group.anchor)) is None:
            return Plan(group)
        space = self.search_space(group.anchor, group) if pattern is Pattern.PRODUCT else None
        return Plan(group, pattern, space, space.default if space else None)

    def write(self, plan: Plan) -> Kernel:
        writer = self.writer(plan.group)
        return writer.finish(self.write_body(writer, plan))

    def write_body(self, writer: AnyWriter, plan: Plan) -> str:
        if (anchor := plan.group.anchor) is None:
            return self.write_elementwise(writer)
        if plan.pattern is Pattern.PRODUCT:
            return self.write_product(writer, anchor, plan)
        return self.kernels[plan.pattern](writer, anchor)
