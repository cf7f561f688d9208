"""Undocumented names of typer."""

from typing import Any


class _AsTyped:
    """Hands on a parameter's value as it is."""

    def coerce(self, value: Any, **context: Any) -> Any:
        return () if value is None and getattr(context.get("param"), "multiple", False) else value


def skip_validation(params: list[Any]) -> list[Any]:
    """Newer versions of typer pass even plain text through pydantic, which is slow to import.

    For parameters that are text or flags. Without this hook of typer's, they stay as they are.
    """
    for param in params:
        if hasattr(param, "get_runtime_param"):
            param.get_runtime_param = _AsTyped
    return params
