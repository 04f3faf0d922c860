import pytest

from tests.blocks import CASES, operands
from tests.harness import check_exact, each_isa


@each_isa
@pytest.mark.parametrize("case", CASES)
def test_the_reference_bits(isa, case):
    function, inputs = operands(**CASES[case])
    check_exact(isa, function, *inputs, launches=1)
