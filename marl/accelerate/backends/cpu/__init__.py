"""The CPU backend. TorchInductor generates the kernels, and their calls are captured once and replayed from C++.

In order: `code_generation`, `capture`, `memory_planning`, `cpp_source`, `cpp_compiler`, and at run time `runtime`.
"""
