"""Who decides: a policy in this process, or one behind `serve`. Both answer in plain JSON."""

import copy
import json
import os
from dataclasses import asdict
from typing import Any, TypeAlias

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.decide import acting
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request.freshness import Freshness
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.workflows.serve import settings as serving
from rllib_masked_trading.workflows.storage.folders import display, local_copy
from rllib_masked_trading.workflows.trade.settings import NotYetError

Json = dict[str, Any]
PolicySource: TypeAlias = "str | os.PathLike[str] | Policy"


class Local:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.about = copy.copy(policy), policy.describe()
        self.policy.freshness = Freshness(closed_bars=False)  # the step judges that, by its clock

    def book(self, request: Json) -> Json:
        return asdict(acting.act_book(self.policy, request))

    def accounts(self, requests: list[Json]) -> list[Json]:
        """A `Decision` for each, or else a `detail` that says why not."""
        results = self.policy.act_many(requests)
        return [{"detail": str(r)} if isinstance(r, InputError) else asdict(r) for r in results]


class Served:
    policy = None

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self.about = self._ask("/v1/policy")

    def book(self, request: Json) -> Json:
        return self._ask(serving.BOOK, request)

    def accounts(self, requests: list[Json]) -> list[Json]:
        return self._ask(serving.BATCH, {"requests": requests})["results"]

    def _ask(self, route: str, body: Json | None = None) -> Json:
        import requests

        headers, shown = {"Content-Type": "application/json"}, display(self._url)
        if token := os.environ.get(serving.TOKEN_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {token}"
        # The server keeps no state, so asking again is always safe.
        again = requests.adapters.Retry(
            3, backoff_factor=0.2, status_forcelist=(500, 503), allowed_methods=None
        )
        try:
            with requests.Session() as session:
                session.mount(self._url, requests.adapters.HTTPAdapter(max_retries=again))
                response = session.request(
                    *("POST" if body else "GET", self._url + route),
                    data=body and json.dumps(body),
                    headers=headers,
                    timeout=serving.TIMEOUT_SECONDS,
                )
            answer = response.json()
        except requests.RequestException as error:
            raise NotYetError(
                f"no answer from {shown} ({type(error).__name__}); is `serve` running there?"
            ) from None
        if not response.ok:
            raise UserError(f"{shown} answered {response.status_code}: {answer.get('detail')}")
        if body and answer["fingerprint"] != self.about["fingerprint"]:
            raise NotYetError(f"{shown} was given another policy during this step; call again")
        return answer


Decider = Local | Served


def is_served(source: PolicySource) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def open_decider(source: PolicySource, allow_imports: bool) -> Decider:
    decider: Decider
    if is_served(source):
        decider = Served(str(source))
    elif isinstance(source, Policy):
        decider = Local(source)
    else:
        folder = local_copy(os.fspath(source))
        decider = Local(Policy.load(folder, allow_imports=allow_imports))
    if "account" not in decider.about:
        raise UserError("this policy was not trained on bars, so it cannot trade")
    return decider
