"""The QNN op set (`relay_ops.qnn`) and the tools to read and rewrite Relax graphs that use it."""
