# Written by tools/catalogue.py from the rules' source.

from collections.abc import Mapping

import torch
from torch.optim.optimizer import ParamsT

from .rule_classes import Hyper, RuleClass

class AdaBelief(RuleClass):
    """Adam that divides by how far the gradient strays from its mean (Zhuang et al. 2020)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 1e-16, eps_root: Hyper[float] = 1e-16, weight_decay: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class AdamMini(RuleClass):
    """AdamW with one second moment for each block of a tensor, which halves the state (Zhang et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.0, blocks: Hyper[int | None] = None,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Adan(RuleClass):
    """Adaptive Nesterov momentum, which also averages the change in the gradient (Xie et al. 2022)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *,
        betas: Hyper[tuple[float, float, float]] = (0.98, 0.92, 0.99), eps: Hyper[float] = 1e-08,
        eps_root: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class AddSign(RuleClass):
    """SGD with longer steps where the gradient has the sign of its moving average (Bello et al. 2017)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.01, *, beta: Hyper[float] = 0.9, alpha: Hyper[float] = 1.0,
        sign_decay: Hyper[float] = 1.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class AdEMAMix(RuleClass):
    """AdamW plus `alpha` times a second, much slower average of the gradient (Pagliardini et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *,
        betas: Hyper[tuple[float, float, float]] = (0.9, 0.999, 0.9999), alpha: Hyper[float] = 5.0,
        eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class ADOPT(RuleClass):
    """Momentum on each gradient divided by the root mean square of the earlier ones (Taniguchi et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.9999),
        eps: Hyper[float] = 1e-06, weight_decay: Hyper[float] = 0.0, decouple: Hyper[bool] = False,
        clip_power: Hyper[float | None] = 0.25,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class CAME(RuleClass):
    """Adafactor with momentum, which takes smaller steps where updates stray from that momentum (Luo et al. 2023)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.0002, *,
        betas: Hyper[tuple[float, float, float]] = (0.9, 0.999, 0.9999),
        eps: Hyper[tuple[float, float]] = (1e-30, 1e-16), clip_threshold: Hyper[float] = 1.0,
        weight_decay: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class ClassicalMomentum(RuleClass):
    """Momentum whose velocity includes the learning rate (Polyak 1964; Sutskever et al. 2013)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.01, *, momentum: Hyper[float] = 0.9, nesterov: Hyper[bool] = False,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Dion2(RuleClass):
    """Muon on only the largest `fraction` of the momentum's rows, while the others gather gradients (Ahn et al.
    2025)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.01, *, fraction: Hyper[float] = 0.25, ef_decay: Hyper[float] = 0.95,
        weight_decay: Hyper[float] = 0.01, ns_coefficients: Hyper[tuple[float, float, float] | tuple[tuple[float, float,
         float], ...] | str] = 'polar_express', eps: Hyper[float] = 1e-08, ns_steps: Hyper[int] = 5,
        adjust_lr_fn: Hyper[str | None] = 'spectral_unclamped', precision: Hyper[str | None] = 'bfloat16',
        flatten: Hyper[bool] = True, transposed: Hyper[bool] = False,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class GaLore(RuleClass):
    """Adam on the gradient's projection onto its leading singular vectors, to save memory (Zhao et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 1e-06, weight_decay: Hyper[float] = 0.0, rank: Hyper[int] = 128,
        update_proj_gap: Hyper[int] = 200, scale: Hyper[float] = 0.25,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class KerasAdam(RuleClass):
    """Adam with the bias corrections folded into the step size (Kingma and Ba 2015, section 2)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 1e-07, amsgrad: Hyper[bool] = False,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class KLSOAP(RuleClass):
    """SOAP, with each axis's covariance taken after the gradient is whitened along the others (Lin et al. 2025)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.003, *, betas: Hyper[tuple[float, float]] = (0.9, 0.95),
        eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.01, shampoo_beta: Hyper[float] = 0.95,
        precondition_frequency: Hyper[int] = 1, max_precondition_dim: Hyper[int] = 10000,
        max_update_rms: Hyper[float] = 1.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class LAMB(RuleClass):
    """AdamW's update, rescaled to the norm of each tensor (You et al. 2020)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 1e-06, weight_decay: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class LARS(RuleClass):
    """Momentum on the gradient, rescaled to a fraction of the norm of each tensor (You et al. 2017)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 1.0, *, momentum: Hyper[float] = 0.9,
        weight_decay: Hyper[float] = 0.0, trust_coefficient: Hyper[float] = 0.001, eps: Hyper[float] = 0.0,
        nesterov: Hyper[bool] = False,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Lion(RuleClass):
    """A step of fixed size along the sign of the momentum (Chen et al. 2023)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.0001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.99),
        weight_decay: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class MARS(RuleClass):
    """AdamW on the gradient, corrected by its change and clipped to a norm of 1: MARS-approx (Yuan et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.003, *, betas: Hyper[tuple[float, float]] = (0.95, 0.99),
        gamma: Hyper[float] = 0.025, eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.0,
        optimize_1d: Hyper[bool] = False, lr_1d_factor: Hyper[float] = 1.0,
        betas_1d: Hyper[tuple[float, float]] = (0.9, 0.95), weight_decay_1d: Hyper[float] = 0.1,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class NorMuon(RuleClass):
    """Muon with each neuron's row divided by its own root mean square (Li et al. 2025)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.02, *, momentum: Hyper[float] = 0.95, beta2: Hyper[float] = 0.95,
        weight_decay: Hyper[float] = 0.0, nesterov: Hyper[bool] = True, ns_coefficients: Hyper[tuple[float, float, float
        ] | tuple[tuple[float, float, float], ...] | str] = (3.4445, -4.775, 2.0315), ns_steps: Hyper[int] = 5,
        update_scale: Hyper[str] = 'preserve_norm', eps: Hyper[float] = 1e-10,
        precision: Hyper[str | None] = 'bfloat16', adamw_betas: Hyper[tuple[float, float]] = (0.9, 0.95),
        split: Hyper[int | tuple[int, ...] | None] = None, flatten: Hyper[bool] = True, transposed: Hyper[bool] = False,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class NovoGrad(RuleClass):
    """Momentum on the gradient over a moving average of each tensor's gradient norm (Ginsburg et al. 2019)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.25),
        eps: Hyper[float] = 1e-06, weight_decay: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Powerball(RuleClass):
    """Classical momentum on the gradient's magnitude to the power `gamma` (Yuan et al. 2016)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.01, *, gamma: Hyper[float] = 0.5, momentum: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class PowerSign(RuleClass):
    """SGD with exponentially longer steps where the gradient has the sign of its average (Bello et al. 2017)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.01, *, beta: Hyper[float] = 0.9,
        base: Hyper[float] = 2.718281828459045, sign_decay: Hyper[float] = 1.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Prodigy(RuleClass):
    """Adam whose step size `d` is its own estimate of the distance to the solution (Mishchenko and Defazio 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 1.0, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        beta3: Hyper[float | None] = None, eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.0,
        decouple: Hyper[bool] = True, use_bias_correction: Hyper[bool] = False, safeguard_warmup: Hyper[bool] = False,
        d0: Hyper[float] = 1e-06, d_coef: Hyper[float] = 1.0, growth_rate: Hyper[float] = ...,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class ProdigyPlusScheduleFree(RuleClass):
    """Prodigy's step size with schedule-free averaging, so that it needs neither a rate nor a schedule (Booker
    2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 1.0, *, betas: Hyper[tuple[float, float]] = (0.9, 0.99),
        beta3: Hyper[float | None] = None, eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.0,
        d0: Hyper[float] = 1e-06, d_coef: Hyper[float] = 1.0, d_limiter: Hyper[bool] = True,
        factored: Hyper[bool] = True, use_stableadamw: Hyper[bool] = True, slice_p: Hyper[int] = 11,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class PSGDKron(RuleClass):
    """Momentum, whitened by a factor `q` for each axis, which is fitted by gradient descent (Li 2018 and 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, momentum: Hyper[float] = 0.9,
        weight_decay: Hyper[float] = 0.0, precondition_lr: Hyper[float] = 0.1,
        precondition_frequency: Hyper[int | None] = None, max_size_triangular: Hyper[int] = 8192,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class RowWiseAdagrad(RuleClass):
    """AdaGrad with one accumulator for each index of the first axis, for embedding tables (Mudigere et al. 2022)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.01, *, initial_accumulator_value: Hyper[float] = 0.0,
        eps: Hyper[float] = 1e-10,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class ScheduleFreeAdamW(RuleClass):
    """AdamW with an average of its iterates `z` in place of momentum and of a schedule (Defazio et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.0025, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.0, warmup_steps: Hyper[float] = 0,
        r: Hyper[float] = 0.0, weight_lr_power: Hyper[float] = 2.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class ScheduleFreeSGD(RuleClass):
    """SGD with an average of its iterates `z` in place of momentum and of a schedule (Defazio et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 1.0, *, momentum: Hyper[float] = 0.9,
        weight_decay: Hyper[float] = 0.0, warmup_steps: Hyper[float] = 0, r: Hyper[float] = 0.0,
        weight_lr_power: Hyper[float] = 2.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Scion(RuleClass):
    """Of all steps whose norm is `scale`, takes the one that best follows the momentum (Pethick et al. 2025)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, momentum: Hyper[float] = 0.1,
        norm_type: Hyper[str] = 'spectral', scale: Hyper[float] = 1.0, constraint: Hyper[bool] = False,
        weight_decay: Hyper[float] = 0.0, eps: Hyper[float] = 1e-08, ns_coefficients: Hyper[tuple[float, float, float] |
         tuple[tuple[float, float, float], ...] | str] = (3.4445, -4.775, 2.0315), ns_steps: Hyper[int] = 5,
        precision: Hyper[str | None] = 'bfloat16', flatten: Hyper[bool] = True, transposed: Hyper[bool] = False,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Shampoo(RuleClass):
    """Momentum between the inverse fourth roots of the gradient's two covariances (Gupta et al. 2018)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.0, shampoo_beta: Hyper[float | None] = None,
        matrix_eps: Hyper[float] = 1e-12, precondition_frequency: Hyper[int] = 10,
        block_size: Hyper[int | tuple[int, str]] = 1024, graft: Hyper[bool] = True,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class SOAP(RuleClass):
    """Adam in the eigenbasis of the gradient's covariance along each axis (Vyas et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.003, *, betas: Hyper[tuple[float, float]] = (0.95, 0.95),
        eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.01, shampoo_beta: Hyper[float | None] = None,
        precondition_frequency: Hyper[int] = 10, max_precondition_dim: Hyper[int] = 10000,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Sophia(RuleClass):
    """Momentum over an average of the Hessian's diagonal, clipped to 1 in each element (Liu et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.0001, *, betas: Hyper[tuple[float, float]] = (0.965, 0.99),
        rho: Hyper[float] = 0.04, eps: Hyper[float] = 1e-12, weight_decay: Hyper[float] = 0.1,
        hessian: Hyper[float | None] = None,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class SPlus(RuleClass):
    """The sign of the momentum in the eigenbases of the gradient's two covariances (Frans et al. 2025)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.1, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        weight_decay: Hyper[float] = 0.01, ema_rate: Hyper[float] = 0.999, inverse_steps: Hyper[int] = 100,
        nonstandard_constant: Hyper[float] = 0.001, max_dim: Hyper[int] = 10000,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class StableAdamW(RuleClass):
    """AdamW that slows a tensor down while its gradients outgrow their second moment (Wortsman et al. 2023)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.99),
        eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.01,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class WindowGrad(RuleClass):
    """AdaGrad over a moving window of squared gradients (Zeiler 2012, idea 1)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.01, *, rho: Hyper[float] = 0.95, eps: Hyper[float] = 1e-08,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class Yogi(RuleClass):
    """Adam whose second moment moves by addition, so that it cannot fall quickly (Zaheer et al. 2018)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.01, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 0.001, initial_accumulator_value: Hyper[float] = 1e-06, weight_decay: Hyper[float] = 0.0,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...

class APOLLO(RuleClass):
    """AdamW that keeps its moments for a random projection of the gradient: `apollo(adamw())` (Zhu et al. 2024)."""
    def __init__(
        self, params: ParamsT, lr: Hyper[float] = 0.001, *, betas: Hyper[tuple[float, float]] = (0.9, 0.999),
        eps: Hyper[float] = 1e-08, weight_decay: Hyper[float] = 0.01, amsgrad: Hyper[bool] = False,
        maximize: Hyper[bool] = False, rank: Hyper[int] = 256, update_proj_gap: Hyper[int] = 200,
        scale: Hyper[float] = 1.0, scale_type: Hyper[str] = 'channel', max_growth: Hyper[float] = 1.01,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None, skip_nonfinite: bool = False, max_grad_norm: float | None = None, seed: int = 0,
        in_backward: bool = False, fused: bool | None = None, offload: bool = False, capturable: bool = False,
        backend: str | None = None, differentiable: bool = False,
    ) -> None: ...
