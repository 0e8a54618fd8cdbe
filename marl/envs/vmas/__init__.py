"""The adapter for VMAS scenarios.

`adapter.VmasEnv` is the entry point. It owns one VMAS `Environment`, called the live simulator. Scratch simulators are
temporary copies, on which `tracing` compiles the step and `reset` analyzes the masked reset.
"""
