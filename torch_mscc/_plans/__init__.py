"""The language of plans, and its compiler. The prover is in the C library."""
