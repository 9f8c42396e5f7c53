"""Unscales the gradients after a step, for a `GradScaler` that has left that to the optimizer."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from .distributed.meshes import local_of


@torch.no_grad()
def unscale_gradients(params: Iterable[torch.Tensor], scale: torch.Tensor, found_inf: torch.Tensor | None) -> None:
    """Divide each `.grad` by the scale, as torch's fused steps do. After an overflow they stay as they are."""
    if found_inf is not None:
        scale = torch.where(found_inf.to(scale.device) != 0, 1, scale)  # on the device, so that the host need not wait
    by_device: dict[torch.device, dict[object, torch.Tensor]] = defaultdict(dict)
    for param in params:
        if (grad := param.grad) is None:
            continue
        if grad.is_sparse:  # its values may be another tensor's
            param.grad = grad / scale.to(grad.device).reshape(())
        else:
            local = local_of(grad)
            by_device[local.device][local.data_ptr() or id(local)] = local  # parameters may share one gradient
    for device, grads in by_device.items():
        torch._foreach_div_(list(grads.values()), scale.to(device).reshape(()))
