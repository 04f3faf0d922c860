"""What can be learnt about the Arm kernels on a machine that is not one."""
