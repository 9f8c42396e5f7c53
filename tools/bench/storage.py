"""The ways to store weights and state whose memory, time and loss are measured."""

from typing import NamedTuple


class Storage(NamedTuple):
    weights: str
    rounding: str = "nearest"
    state_dtype: str = "float32"

    @property
    def options(self) -> dict[str, str]:
        return {"rounding": self.rounding, "state_dtype": self.state_dtype}

    @property
    def name(self) -> str:
        rounding = f", {self.rounding}" * (self.weights != "float32")
        return self.weights + rounding + f", {self.state_dtype} state" * (self.state_dtype != "float32")


STORAGE = {
    storage.name: storage
    for storage in [
        Storage("float32"),
        Storage("float32", state_dtype="int8"),
        *(Storage("bfloat16", rounding) for rounding in ("master", "kahan", "residual", "stochastic", "nearest")),
        Storage("bfloat16", "stochastic", "bfloat16"),
        Storage("bfloat16", "residual", "int8"),
        Storage("bfloat16", "stochastic", "int8"),
        Storage("bfloat16", "stochastic", "int4"),
    ]
}
