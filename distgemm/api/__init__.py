"""The public functions and classes, which only read their arguments. Every rank of the communicator makes each call."""

from distgemm.api.products import GemmPlan, Plan, capabilities, gemm, matmul, plan, plan_gemm, redistribute, synchronize

__all__ = ["GemmPlan", "Plan", "capabilities", "gemm", "matmul", "plan", "plan_gemm", "redistribute", "synchronize"]
