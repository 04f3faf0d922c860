"""The kernels that are not products."""
