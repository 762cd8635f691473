"""Pure, jittable decoding: the state, trees, the verifier and the loop."""
