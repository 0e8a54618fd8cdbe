"""Traces the step of a VMAS scenario as a guarded graph. `docs/tracer.md` explains how the modules work together."""
