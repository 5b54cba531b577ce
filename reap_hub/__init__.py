"""Prune a Mixture-of-Experts model with REAP, one layer at a time. See docs/api.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reap_hub.api import explore, plan, prune, push, verify
from reap_hub.errors import ReapHubError
from reap_hub.progress import Step
from reap_hub.recipe import Recipe

if TYPE_CHECKING:
    from reap_hub.commands.card import update_card
    from reap_hub.publishing.review import publish_reviewed
    from reap_hub.report.report import Report
    from reap_hub.result import Exploration, Plan, Result

__all__ = [
    "Exploration",
    "Plan",
    "ReapHubError",
    "Recipe",
    "Report",
    "Result",
    "Step",
    "explore",
    "plan",
    "prune",
    "publish_reviewed",
    "push",
    "update_card",
    "verify",
]

_ON_DEMAND = {
    "Exploration": "result",
    "Plan": "result",
    "Report": "report.report",
    "Result": "result",
    "publish_reviewed": "publishing.review",
    "update_card": "commands.card",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'reap_hub' has no attribute '{name}'")
        return getattr(import_module(f"reap_hub.{_ON_DEMAND[name]}"), name)
