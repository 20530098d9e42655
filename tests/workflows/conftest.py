import pytest

from tests.policies import random_policy
from tests.workflows.helpers import walk


@pytest.fixture
def run(tmp_path):
    """A policy that was trained on bars.csv, whose test period starts on 2025-05-01."""
    walk().to_csv(tmp_path / "bars.csv", index=False)
    split = {"validation": "2025-02-01", "test": "2025-05-01"}
    policy, _ = random_policy({"data": {"source": str(tmp_path / "bars.csv"), "split": split}})
    policy.save(tmp_path / "run" / "policy")
    return tmp_path / "run"
