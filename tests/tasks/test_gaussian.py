"""Compares the vb term with a derivation in float64 that uses none of its formulas."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from raytrain_app.tasks.gaussian import Gaussian

BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
ALPHAS_CUMPROD = (1 - BETAS).cumprod(dim=0)


def posterior_variance(t):
    """By Bayes' rule, the precisions of the likelihood of x_t and of the prior given x0 add up."""
    likelihood_precision = (1 - BETAS[t]) / BETAS[t]
    prior_precision = 1 / (1 - ALPHAS_CUMPROD[t - 1])
    return 1 / (likelihood_precision + prior_precision)


def posterior_mean(x0, x_t, t):
    likelihood_part = (1 - BETAS[t]).sqrt() / BETAS[t] * x_t
    prior_part = ALPHAS_CUMPROD[t - 1].sqrt() / (1 - ALPHAS_CUMPROD[t - 1]) * x0
    return posterior_variance(t) * (likelihood_part + prior_part)


def bin_nll(x0, distribution):
    """Returns the negative log-probability of each value's 8-bit bin. The outermost bins reach to infinity."""
    upper = torch.where(x0 == 1, math.inf, x0 + 1 / 255)
    lower = torch.where(x0 == -1, -math.inf, x0 - 1 / 255)
    return -(distribution.cdf(upper) - distribution.cdf(lower)).log()


@pytest.mark.parametrize("t", [0, 1, 2, 300, 999])
def test_the_vb_term_is_exact_and_trains_only_the_variance(t):
    x0 = torch.tensor([[-1, -0.5, 0.1, 0.7, 1.0]], dtype=torch.float64)
    generator = torch.Generator().manual_seed(t)
    eps, eps_error, learned_variance = torch.rand(3, 1, 5, generator=generator, dtype=torch.float64) * 2 - 1
    predicted_eps = eps + eps_error
    x_t = ALPHAS_CUMPROD[t].sqrt() * x0 + (1 - ALPHAS_CUMPROD[t]).sqrt() * eps
    predicted_x0 = (x_t - (1 - ALPHAS_CUMPROD[t]).sqrt() * predicted_eps) / ALPHAS_CUMPROD[t].sqrt()

    # The true variance at t = 0 is zero, so that of t = 1 is used there.
    true_variance = posterior_variance(max(t, 1))
    fraction = (learned_variance + 1) / 2
    model_std = (BETAS[t] ** fraction * true_variance ** (1 - fraction)).sqrt()
    if t == 0:
        expected_nats = bin_nll(x0, Normal(predicted_x0, model_std))
    else:
        true_posterior = Normal(posterior_mean(x0, x_t, t), true_variance.sqrt())
        model_posterior = Normal(posterior_mean(predicted_x0, x_t, t), model_std)
        expected_nats = kl_divergence(true_posterior, model_posterior)

    predicted_eps = predicted_eps.float().requires_grad_()
    learned_variance = learned_variance.float().requires_grad_()
    bits = Gaussian("linear").vb_term(
        x0.float(), x_t.float(), torch.tensor([t]), predicted_eps=predicted_eps, learned_variance=learned_variance
    )
    torch.testing.assert_close(bits.double(), expected_nats / math.log(2), rtol=1e-3, atol=1e-7)
    bits.sum().backward()
    assert predicted_eps.grad is None
    assert learned_variance.grad.isfinite().all()
    assert learned_variance.grad.any()
