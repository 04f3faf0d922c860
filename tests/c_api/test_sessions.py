import numpy as np
import pytest

from tests.c_api.binding import INPUT_ERROR, CallError, Model, Session
from tests.runtime.modules import ROWS, large, large_answer
from tests.runtime.test_sessions import TABLE, follow, growing


def test_sessions_keep_their_own_state(api, tmp_path):
    growing().save(tmp_path / "model.tar")
    model = Model(api, tmp_path / "model.tar")
    first, second = Session(model), Session(model)
    assert api.bridge_keeps_state(model.handle)
    seen = follow(first, 0)
    follow(second, 1)
    with pytest.raises(CallError, match=f"{INPUT_ERROR} .*out of range"):
        first(ids=np.array([1]), gain=np.array(50))
    np.testing.assert_array_equal(first(ids=np.array([1]), gain=np.array(2)), TABLE[[*seen, 1]] * TABLE[2])
    first.reset()
    follow(first, 2)
    inputs = [("ids", np.array([1])), ("gain", np.array(2))]
    with pytest.raises(CallError, match=f"{INPUT_ERROR} .*bridge_session_open"):
        model.run(inputs, [("output_0", np.empty((1, 16), "float32"))])
    for each in (first, second, model):
        each.close()


def test_a_model_with_no_state_has_sessions_too(api, tmp_path):
    large().save(tmp_path / "model.tar")
    model = Model(api, tmp_path / "model.tar")
    assert not api.bridge_keeps_state(model.handle)
    np.testing.assert_array_equal(Session(model)(x=ROWS), large_answer(ROWS))
