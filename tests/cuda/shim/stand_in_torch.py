"""As much of PyTorch as a call with CUDA tensors touches, on the shim's memory. Its own builds need a real driver."""

import contextlib
import ctypes
import sys
from types import SimpleNamespace

import numpy as np


class Torch:
    float32, int64 = "torch.float32", "torch.int64"

    def __init__(self, shim):
        self.driver, self.streams = shim.driver, {0: 0, 1: 0}
        """Each card's current stream."""
        self.cuda = SimpleNamespace(
            current_stream=lambda card: SimpleNamespace(cuda_stream=self.streams[card])
        )

    def __enter__(self):
        sys.modules["torch"] = self
        return self

    def __exit__(self, *_):
        sys.modules["torch"] = None

    class Tensor(SimpleNamespace):
        is_cuda, is_cpu, is_quantized = True, False, False
        detach = to_dense = resolve_neg = contiguous = lambda self: self

        def data_ptr(self):
            return self.address

    @contextlib.contextmanager
    def on(self, card):
        self.driver.cuInit(0)
        self.driver.cuCtxPushCurrent_v2(ctypes.c_long(card + 1))
        yield ctypes.c_void_p(self.streams[card])
        self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_long()))

    def empty(self, shape, dtype, device, skipped=0):
        address, size = ctypes.c_void_p(), np.empty(shape, dtype.removeprefix("torch.")).nbytes
        with self.on(device.index):
            assert not self.driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_long(size + skipped))
        return self.Tensor(shape=shape, dtype=dtype, device=device, address=address.value + skipped)

    def upload(self, array, card=0, skipped=0):
        tensor = self.empty(array.shape, f"torch.{array.dtype}", SimpleNamespace(index=card), skipped)
        self._copy(tensor.address, array.ctypes.data, array.nbytes, card)
        return tensor

    def download(self, tensor):
        """It waits for the current stream alone."""
        array = np.empty(tensor.shape, tensor.dtype.removeprefix("torch."))
        self._copy(array.ctypes.data, tensor.address, array.nbytes, tensor.device.index)
        return array

    def _copy(self, to, source, size, card):
        with self.on(card) as stream:
            assert not self.driver.cuMemcpyAsync(*map(ctypes.c_void_p, (to, source, size)), stream)
