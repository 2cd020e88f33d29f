"""`python -m torch_mscc status`. To answer at once, it imports neither torch nor libmscc."""
