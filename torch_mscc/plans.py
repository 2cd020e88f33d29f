"""Collectives written in Python, and proved before they run. docs/plans.md is the guide."""

from torch_mscc._plans.language import Chunk, Rank, Schedule, Team
from torch_mscc._plans.plan import Plan, Program, load, loads, program

__all__ = ["Chunk", "Plan", "Program", "Rank", "Schedule", "Team", "load", "loads", "program"]
