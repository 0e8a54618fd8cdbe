"""The errors for NaN or infinite values in training and evaluation."""

from marl.errors import DivergedError

ENV_HINT = "Check the values that the environment returns, or run `marl check TASK`."


def make_divergence_error(group: str, quantity: str, frames: int, num_envs: int) -> DivergedError:
    """Return the error for a non-finite `quantity`, such as `"reward"`, in the step that starts at `frames`."""
    hint = ENV_HINT if quantity in ("reward", "observation") else "Try a lower lr."
    step = frames // num_envs + 1
    return DivergedError(
        f"Group {group!r} has a NaN or infinite {quantity} at step {step:,} (frame {frames:,}). {hint}"
    )
