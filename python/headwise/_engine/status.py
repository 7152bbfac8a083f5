"""What `headwise.status` answers. Each adapter fills it in for its own kind of model."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Status:
    #: Whether any of the model's attention runs on Headwise.
    served: bool
    #: Whether it leaves out the padding of its batches.
    unpadded: bool = False
    #: What stays with the host, such as "attention", "padding" or the name of a part, and why.
    with_host: Mapping[str, str] = field(default_factory=dict)
    #: How a model of transformers leaves it out: by "packing", by "groups", or by "groups and packing" in its parts.
    unpadded_by: str | None = None

    def __str__(self) -> str:
        served = "Attention runs on Headwise." if self.served else "Attention does not run on Headwise."
        how = f" by {self.unpadded_by}" if self.unpadded_by else ""
        unpadded = f"Padding is skipped{how}." if self.unpadded else "Padding is computed."
        reasons = (f"  With the host: {part}, since {reason}" for part, reason in self.with_host.items())
        return "\n".join([f"{served} {unpadded}", *reasons])
