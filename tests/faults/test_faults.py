import pytest

from tests.faults.plant import FAULTS, ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault["name"])
def test_each_fault_can_still_be_planted(fault):
    assert (ROOT / fault["file"]).read_text().count(fault["old"]) == 1
    for test in fault["tests"]:
        path, _, name = test.partition("::")
        assert f"def {name.partition('[')[0]}" in (ROOT / path).read_text()
