"""Pure, jittable decoding: the state, the verifier, and one file for each method."""
