"""The back ends. Each module registers its kernels with the operations that it implements."""
