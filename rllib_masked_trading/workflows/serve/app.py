"""The Ray Serve application. `serve run` and `serve deploy` take `build` by its import path.

Replicas carry the policy in their arguments and never read its folder. So one that is added or
restarted next week serves the same weights, and a bad folder fails before any replica is touched.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI
from ray import serve
from ray.serve import metrics

from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request.freshness import Freshness
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.saved.store import Tensors
from rllib_masked_trading.workflows.serve import answers, routes
from rllib_masked_trading.workflows.serve.access import Access, Guard
from rllib_masked_trading.workflows.serve.example import example_bodies
from rllib_masked_trading.workflows.serve.intake import Intake
from rllib_masked_trading.workflows.serve.log import DecisionLog
from rllib_masked_trading.workflows.serve.settings import MAX_ONGOING, ServeSettings, token_digest
from rllib_masked_trading.workflows.storage.folders import local_copy

METRICS = {  # each one's label, and its help
    "decisions": ("outcome", "Decisions, by buy, sell, hold, gated or observation."),
    "blocks": ("rule", "Decisions in which this rule blocked an action."),
    "refusals": ("field", "Requests that could not be decided, by the part at fault."),
    "unlogged": ("path", "Requests that the decision log could not take."),
}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are `ServeSettings`."""
    settings = ServeSettings.parse(args, "args")
    policy = Policy.load(local_copy(settings.policy), allow_imports=settings.allow_imports)
    return bind(policy, settings)


def bind(policy: Policy, settings: ServeSettings) -> serve.Application:
    scaling: dict[str, Any] = {"num_replicas": settings.replicas}
    if settings.max_replicas:
        bounds = {"min_replicas": settings.replicas, "max_replicas": settings.max_replicas}
        pace = {"target_ongoing_requests": 8, "upscale_delay_s": 5, "look_back_period_s": 15}
        scaling = {"autoscaling_config": bounds | pace}
    deployment = serve.deployment(
        serve.ingress()(PolicyServer),
        **scaling,
        ray_actor_options={"num_cpus": settings.cpus_per_replica},
        max_ongoing_requests=MAX_ONGOING,
        max_queued_requests=settings.max_queued,
        backpressure_config={"retry_after_s": 1},
        max_surge_percent=100,  # in a swap, old replicas serve until new ones are ready
        max_constructor_retry_count=2,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.5,
        logging_config={"enable_access_log": False},
    )
    access = Access(token_digest(), settings.allow_anonymous)
    code = policy.manifest, policy.tensors, _import_roots(policy)
    return deployment.bind(*code, access, settings.freshness, settings.log)


def _import_roots(policy: Policy) -> list[str]:
    """Where the user's code was found, which a replica's own search path may lack."""
    names = (path.partition(":")[0].partition(".")[0] for path in policy.manifest.imports.values())
    tops = [sys.modules[name] for name in names]
    found = (next(iter(getattr(m, "__path__", ())), getattr(m, "__file__", None)) for m in tops)
    return [str(Path(location).parent) for location in found if location]


class PolicyServer:
    def __init__(
        self,
        manifest: Manifest,
        tensors: Tensors,
        import_roots: list[str],
        access: Access,
        freshness: Freshness,
        log: str | None,
    ) -> None:
        sys.path += import_roots
        self._policy = policy = Policy(manifest, tensors)
        self._access = access
        self._log = DecisionLog(Path(log), policy) if log else None
        self._tally: routes.Tally = Counter()
        # Load the compiled code now, not during someone's request.
        layout = policy.interface.layout
        mask = layout.nested_mask(np.ones(layout.mask_size))
        policy.act_on_observation(np.zeros(policy.interface.size), mask)
        for route, body in example_bodies(policy).items():
            with suppress(InputError):  # a user's function may refuse made-up bars
                answers.ANSWERS[route](policy, body)
        policy.freshness = freshness  # only now, since the examples are old

    async def __serve_build_asgi_app__(self) -> FastAPI:
        self._reporter = asyncio.create_task(self._report())
        api = routes.make_api(self._policy, self._decide, self._tally, self._log)
        api.add_middleware(Intake)
        api.add_middleware(Guard, self._access)
        return api

    # No waiting: a batch is whatever arrived while the last one ran.
    @serve.batch(max_batch_size=MAX_ONGOING, batch_wait_timeout_s=0)
    async def _decide(self, requests: list[object]) -> list[answers.Result]:
        return answers.decide(self._policy, requests)

    async def _report(self) -> None:
        """Ray's counters cost as much as a decision, so they are fed once a second."""
        counters = {
            name: metrics.Counter(f"masked_trading_{name}", text, (label, "fingerprint"))
            for name, (label, text) in METRICS.items()
        }
        while True:
            await asyncio.sleep(1)
            for (name, value), count in self._tally.items():
                tags = {METRICS[name][0]: value, "fingerprint": self._policy.fingerprint}
                counters[name].inc(count, tags)
            self._tally.clear()
