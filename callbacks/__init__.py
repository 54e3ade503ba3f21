"""Training callbacks. Those for frameworks are in the modules `lightning` and `huggingface`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError('the callbacks need PyTorch: pip install "sl-tracker[torch]"')

from sl_tracker.callbacks.run import ScalingRun
from sl_tracker.callbacks.schedule import warmup_constant

__all__ = ["ScalingRun", "warmup_constant"]
