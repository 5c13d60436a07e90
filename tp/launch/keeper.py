"""The name of `tp.process.reaper` in the plugins of tp 0.1.0, of which snapshots hold copies."""

from tp.process.reaper import kept

__all__ = ["kept"]
