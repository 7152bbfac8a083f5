"""What `headwise compare` found for a model."""

from dataclasses import dataclass

from .comparison import Comparison

#: Of the results, by how coarsely the model rounds its activations. In 8 bits, the least change moves every rounding.
TOLERANCES = {32: 1e-3, 16: 5e-2, 8: 0.5}
#: A ratio nearer to 1 than this is within the noise of a timing.
_LEAST_GAIN = 1.05


@dataclass
class Verdict:
    comparison: Comparison
    #: The bits of the model's activations.
    bits: int
    #: What the user pastes to switch.
    lines: str

    @property
    def agrees(self) -> bool:
        return self.comparison.difference <= TOLERANCES[self.bits]

    @property
    def gains(self) -> bool:
        """Time, or a good part of the memory at no cost in time."""
        found = self.comparison
        saves_memory = (found.ours.peak_megabytes or 0) < 0.8 * (found.stock.peak_megabytes or 0)
        is_used = found.ours.is_served or found.ours.is_unpadded
        return is_used and found.speedup >= (1 / _LEAST_GAIN if saves_memory else _LEAST_GAIN)
