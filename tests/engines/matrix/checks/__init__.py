"""What is asked of each set-up, and what is expected. Importing a module adds its checks to `CHECKS`."""

from . import calls, controls, markers, messages, thinking, tools
from .registry import CHECKS

__all__ = ["CHECKS", "calls", "controls", "markers", "messages", "thinking", "tools"]
