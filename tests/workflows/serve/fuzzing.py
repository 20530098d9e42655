"""Sound bodies with one thing wrong, which reach deeper than bodies drawn from a schema."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SCALARS = st.one_of(
    st.floats(),
    st.integers(),
    st.sampled_from([None, True, 0, 1, -1, 1e-99, 1e99, 1e149, -1e149, 5e-324, 2**53, 10**400]),
    st.datetimes().map(str),
    st.text(max_size=5),
)
ANY_JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=4,
)


@st.composite
def damaged(draw, value):
    """`value` with one part, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 15)) == 15:
        return draw(SCALARS | ANY_JSON)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    if draw(st.integers(0, 15)) == 15:
        del copy[key]
    else:
        copy[key] = draw(damaged(copy[key]))
    return copy


def check_on(bodies, count, check):
    options = {"derandomize": True, "deadline": None, "suppress_health_check": list(HealthCheck)}
    settings(max_examples=count, database=None, **options)(given(bodies)(check))()
