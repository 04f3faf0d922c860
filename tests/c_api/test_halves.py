import numpy as np
import pytest

from tests.c_api.binding import CallError, Model
from tests.halves import assert_same_bits
from tests.runtime.modules import X
from tests.runtime.test_halves import answer, thirds


def test_bfloat16_ports(api, tmp_path):
    thirds("bfloat16").save(tmp_path / "model.tar")
    model, result = Model(api, tmp_path / "model.tar"), np.zeros(X.shape, "bfloat16")
    assert model.ports("input") == [("x", 4, 16, [5, 64])]
    model.run([("x", X.astype("bfloat16"))], [("output_0", result)])
    assert_same_bits([result], [answer("bfloat16")])
    with pytest.raises(CallError, match=r" float16\[5, ?64\].* bfloat16\[5, ?64\]"):
        model.run([("x", X.astype("float16"))], [("output_0", result)])
