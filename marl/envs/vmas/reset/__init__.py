"""The masked reset of VMAS envs: `env.reset(mask)`, which resets only the envs whose episodes have ended.

A scenario's `reset_world_at(env_index)` has two forms. The *full reset* (`env_index=None`) resets all envs. The
*one-env reset* resets a single env, at nearly the same cost. A masked reset must be equivalent to a one-env reset of
each masked env, and this package makes it cheaper where that equivalence can be established.

| Module | Purpose |
|---|---|
| `masked_reset` | Selects one of three methods and performs the masked reset. Start here. |
| `initial_state_cache` | The fastest method: initial states, pre-sampled by full resets of a scratch simulator. |
| `direct_reset` | Resets the live simulator, and restores the state of the unmasked envs. |
| `verified_scenarios` | The bundled scenarios whose two resets are verified to be equivalent by a test. |
| `equivalence_proof` | Proves that equivalence for any other scenario, by dependency tracking. |
| `dependency_tracker`, `dependency_labels`, `symbolic_index` | Track the expression behind each tensor element. |
| `sampling_plan` | What the cache needs to know about a reset, from either of those two sources. |
| `full_reset_state` | Detects a value that all envs share and that only the full reset resamples. |
| `dispatch_modes` | Records or modifies the random operations and the reads of a reset. |
"""
