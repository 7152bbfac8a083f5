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

    def __str__(self) -> str:
        served = "Attention runs on Headwise." if self.served else "Attention does not run on Headwise."
        unpadded = "Padding is skipped." if self.unpadded else "Padding is computed."
        reasons = (f"  With the host: {part}, since {reason}" for part, reason in self.with_host.items())
        return "\n".join([f"{served} {unpadded}", *reasons])
