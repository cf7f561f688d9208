"""Makes an optimizer's saved state follow its parameters through a `rename`."""

from typing import Any

from ckptmgr.format.index import Node
from ckptmgr.state.load.renaming import Renaming


def renamed(node: Node, path: str, renaming: Renaming) -> tuple[Node, set[str], list[set[str]]]:
    """An optimizer node under the live names, without the parameters that are left alone.

    Also returns what stays as it is: the state of these parameters, and each group's options.
    """
    _, groups, state, rest = node
    names = {name: renaming.parameter(name) for records, _ in groups for name in records}
    taken = {new for name, new in names.items() if new != name}
    live = {name: new for name, new in names.items() if new and (new != name or new not in taken)}

    def under_live_names(by_name: dict[str, Any]) -> dict[str, Any]:
        return {live[name]: value for name, value in by_name.items() if name in live}

    kept = renaming.kept_in(path)
    stateless = {new for name, new in live.items() if ("state", name) in kept}
    options = [
        {key for key in own if ("param_groups", str(at), key) in kept}
        for at, (_, own) in enumerate(groups)
    ]
    groups = [[under_live_names(records), own] for records, own in groups]
    return ["optimizer", groups, under_live_names(state), rest], stateless, options
