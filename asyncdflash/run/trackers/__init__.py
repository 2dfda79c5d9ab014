"""TensorBoard and Weights & Biases, each in a process of its own that follows `metrics.jsonl`.

That way a tracker can fail, hang, print or ask for a login, and no step waits for it.
"""

from asyncdflash.run.trackers.tracker import Tracker, check_installed, wanted

__all__ = ["Tracker", "check_installed", "wanted"]
