# The function works from any directory, also for a target of another one.
tilepipe_add_kernels(own_kernel HEADER square.h KERNELS Square)
