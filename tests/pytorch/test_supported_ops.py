"""docs/supported-ops.md is made from the frontend's tables. Run this module to write it again."""

import textwrap
from pathlib import Path

from bridge.frontend.pytorch.primitives import PRIMITIVES
from bridge.frontend.pytorch.rules import RULES
from bridge.frontend.pytorch.rules.registry import OPTIONAL_RULES

PAGE = Path(__file__).parents[2] / "docs" / "supported-ops.md"

INTRODUCTION = """\
# Supported PyTorch ops

Names are those of PyTorch's dispatcher, which are also the ones in our errors. Besides the ops listed, the
frontend takes:

- any op whose operands do not depend on an input, by computing it during import;
- any view, and the in-place and `out=` forms of a supported op;
- any op that PyTorch defines or decomposes in terms of supported ones, such as `conv2d`, `einsum`, `elu`,
  `softplus`, trilinear resizing and `nn.MultiheadAttention`.

Each `aten` op takes quantized tensors as well as float ones. [pytorch.md](pytorch.md) says how, and what is
refused; [`register_op`](pytorch.md#your-own-ops) adds more. For ONNX see [onnx.md](onnx.md).
[What runs in integers](integer-ops.md) is the same for both.
"""


def page():
    groups = {}
    for op in RULES.keys() | PRIMITIVES:
        groups.setdefault(op.namespace, set()).add(op.overloadpacket.__name__)
    for namespace, _, name in (key.partition("::") for key in OPTIONAL_RULES):
        groups.setdefault(namespace, set()).add(name)
    titles = {
        "torchao": "Quantization in blocks",
        "quantized": "Eager, FX and TorchScript quantization",
        "quantized_decomposed": "PT2E quantization",
        "aten": "Tensor ops",
    }
    sections = [INTRODUCTION]
    for namespace, names in sorted(groups.items(), key=lambda group: list(titles).index(group[0])):
        listed = textwrap.fill(
            ", ".join(f"`{name}`" for name in sorted(names, key=lambda n: (n.lstrip("_"), n))), 115
        )
        sections.append(f"## {titles[namespace]}: `{namespace}`\n\n{listed}\n")
    return "\n".join(sections)


def test_the_page_is_current():
    assert PAGE.read_text() == page(), f"run python -m {__name__}"


if __name__ == "__main__":
    PAGE.write_text(page())
