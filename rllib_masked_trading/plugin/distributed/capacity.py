"""Refuse work that a cluster cannot place. Ray would wait for it for ever."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.plugin import ray_private

Resources = Mapping[str, float]

_ROUNDING = 1e-6
_AUTOSCALER_SECONDS = 30  # it looks every 5 s


def require_resources(bundles: Sequence[Resources], what: str) -> None:
    """Raise `UserError` unless the cluster has, or can grow, room for all `bundles` at once.

    A bundle, such as `{"CPU": 1, "GPU": 0.5}`, must fit on one node. Call it inside `ray_session`.
    """
    import ray

    bundles = [{name: amount for name, amount in bundle.items() if amount} for bundle in bundles]
    bundles = [bundle for bundle in bundles if bundle]
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if fits(bundles, nodes):
        return
    grows = _autoscaler_accepts(bundles)
    if grows:
        return
    names = sorted({name for bundle in bundles for name in bundle})
    present = [{name: node.get(name, 0) for name in names} for node in nodes]
    limit = "" if grows is None else ", and its autoscaler cannot add enough"
    raise UserError(
        f"{what} needs {_describe(bundles)}, but the nodes of this Ray cluster have "
        f"{_describe(present)}{limit}. Lower run.workers, run.runners, run.learners or the GPUs "
        "of each (each of run.seeds has its own), or use a cluster that has more"
    )


def fits(bundles: Sequence[Resources], nodes: Sequence[Resources]) -> bool:
    """False only when no packing exists: these conditions are necessary, not sufficient."""
    for name in {name for bundle in bundles for name in bundle}:
        needed = sum(bundle.get(name, 0) for bundle in bundles)
        if needed > sum(node.get(name, 0) for node in nodes) + _ROUNDING:
            return False
    for shape in {tuple(bundle.items()) for bundle in bundles}:
        as_large = sum(all(bundle.get(k, 0) >= v for k, v in shape) for bundle in bundles)
        if as_large > sum(min(_room(node, k, v) for k, v in shape) for node in nodes):
            return False
    return True


def _room(node: Resources, name: str, amount: float) -> int:
    if name == "GPU" and amount < 1:  # a fraction cannot straddle two devices
        return int(node.get(name, 0)) * math.floor(1 / amount + _ROUNDING)
    return math.floor(node.get(name, 0) / amount + _ROUNDING)


def _describe(groups: Sequence[Resources]) -> str:
    texts = (", ".join(f"{v:g} {k}" for k, v in sorted(group.items())) for group in groups)
    return " + ".join(f"{count} × ({text})" for text, count in Counter(texts).items())


def _autoscaler_accepts(bundles: Sequence[Resources]) -> bool | None:
    """None on a cluster of fixed size.

    Ray does not publish an autoscaler's node types, so ask for the resources and read its verdict.
    """
    import ray

    node_types = ray_private.first_autoscalers_node_types()
    if node_types is not None:
        # The first autoscaler gives no verdict, so it gets the benefit of the doubt. A fixed
        # cluster runs it too, with a made-up type for each node.
        return any(not name.startswith("node_") for name in node_types) or None

    group = ray.util.placement_group([dict(bundle) for bundle in bundles])
    try:
        asked_at = None
        deadline = time.monotonic() + _AUTOSCALER_SECONDS
        while time.monotonic() < deadline and not group.wait(timeout_seconds=0.2):
            demand = ray_private.autoscaler_demand()
            if asked_at is None:
                if any(group.id.hex() in request for request in demand.pending):
                    asked_at = demand.version
            elif demand.version_judged >= asked_at:
                return not any(group.id.hex() in request for request in demand.refused)
        return True
    finally:
        ray.util.remove_placement_group(group)
