"""Families of x86 CPUs. Code for one runs on all its members, with the vectors that they have.

Numba's own key is a CPU's model and every feature, which few nodes share with an image's builder.
"""

from typing import NamedTuple

from numba.core.codegen import get_host_cpu_features

_AVX2 = "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,+sse4.2,+xsave"
_AVX512 = f"{_AVX2},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"


class Family(NamedTuple):
    name: str  # as LLVM knows it
    features: str

    def environment(self) -> dict[str, str]:
        """Of a process that compiles for it."""
        return {"NUMBA_CPU_NAME": self.name, "NUMBA_CPU_FEATURES": self.features}


# The best first, and one for each answer of `networks.fused.products.vectors_of`.
FAMILIES = (
    Family("x86-64-v4", f"{_AVX512},+avx512bf16,+sse4a"),
    Family("x86-64-v4", _AVX512),
    Family("x86-64-v3", _AVX2),
)


def host_features() -> str:
    return get_host_cpu_features()


def runs_on(features: str) -> list[Family]:
    """The families whose code a CPU with these features can run."""
    has = set(features.split(","))
    return [family for family in FAMILIES if has.issuperset(family.features.split(","))]


def family_of(features: str) -> Family | None:
    """Never one with narrower vectors, since arrays are laid out for the CPU's own."""
    wide = "+avx512f" in features
    return next((each for each in runs_on(features) if ("+avx512f" in each.features) == wide), None)
