"""The backend with no kernels of its own: TVM's loops, threaded."""
