"""Looking up rows of a matrix. Plain JAX's `weight[ids]` is the reference, and only a TPU needs anything else."""
