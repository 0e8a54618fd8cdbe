"""Traces tensor programs into graphs and compiles them. No other package depends on a compiler.

`tracer` produces the graph, `guards` detects the Python state that would invalidate it, `passes` rewrites it, and
`backends` generates machine code. `StaticFunction` combines the four.
"""

from marl.accelerate.static_function import StaticFunction

__all__ = ["StaticFunction"]
