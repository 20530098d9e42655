"""The members of a policy that `run.seeds` trained."""

from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.store import member_tensors


def members(policy: Policy) -> dict[int, Policy]:
    """Each as a policy of its own, by seed. A policy of one network has none."""
    manifest = policy.manifest
    alone = manifest.model_copy(
        update={"network": manifest.network.model_copy(update={"seeds": ()})}
    )
    pairs = zip(manifest.network.seeds, member_tensors(manifest, policy.tensors), strict=False)
    return {seed: Policy(alone, tensors) for seed, tensors in pairs}
