"""GP-VAE (Fortuin et al., 2020): an autoencoder whose latent series have a Gaussian-process prior.

The trace in the KL divergence is estimated from the posterior sample of the same training step.
That estimate is unbiased, and its cost is linear in the window length.
"""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jaximpute.models.base import Problem, SeriesModel, apply_mlp, baseline_recipe
from jaximpute.training.batch import Batch, Example
from jaximpute.training.inference import Output
from jaximpute.training.series import SeriesRecipe
from jaximpute.training.task import Term, Terms

Latents = Float[Array, "batch time latents"]


class GPVAE(SeriesModel):
    """A convolutional encoder and an MLP decoder, with the defaults published for PhysioNet.

    As published, the mask of observed cells is not an input of the encoder.

    Attributes:
      latents: The number of latent series.
      width: The width of the encoder.
      hidden_width: The width of the decoder.
      taps: The kernel size of the encoder's convolution.
      length_scale: The length scale of the prior's Cauchy kernel, in steps.
    """

    latents: int = 35
    width: int = 128
    hidden_width: int = 256
    taps: int = 24
    length_scale: float = 7.0

    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        decoded, _ = self.autoencode(batch, None)
        return Output(decoded[..., None])

    @nn.compact
    def autoencode(
        self, batch: Batch, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "batch time variables"], Float[Array, "batch"] | None]:
        """Encode and decode a batch.

        Returns:
          With a `key`, a decoded posterior sample and the KL divergence from the prior. Without
          one, the decoded posterior mean and None.
        """
        dtype = self.compute_dtype
        # XLA on a CPU differentiates a product with patches far faster than a convolution.
        convolved = nn.Dense(self.width, dtype=dtype)(_extract_patches(batch.values, self.taps))
        encoded = apply_mlp(convolved, [self.width, 3 * self.latents], dtype)
        latents, diagonal, superdiagonal = jnp.split(encoded.astype(jnp.float32), 3, -1)

        divergence = None
        if key is not None:
            noise = jax.random.normal(key, latents.shape)
            diagonal = 1 + nn.softplus(diagonal)
            superdiagonal = nn.sigmoid(superdiagonal)
            latents, divergence = sample_posterior(
                latents, diagonal, superdiagonal, noise, self.length_scale
            )

        variable_count = batch.values.shape[-1]
        decoded = apply_mlp(latents, [self.hidden_width, self.hidden_width, variable_count], dtype)
        return decoded.astype(jnp.float32), divergence

    def losses(self, example: Example, key: PRNGKeyArray) -> Terms:
        """Compute the negative ELBO's two terms, for a Gaussian likelihood of unit variance."""
        decoded, divergence = self.autoencode(example.batch, key)
        assert divergence is not None
        is_observed = example.original_observed
        cell_losses = (decoded - example.original_values) ** 2 / 2
        window_losses = jnp.where(is_observed, cell_losses, 0).sum((1, 2))
        return {"likelihood": Term.of(window_losses), "divergence": Term.of(divergence)}


def sample_posterior(
    mean: Latents, diagonal: Latents, superdiagonal: Latents, noise: Latents, length_scale: float
) -> tuple[Latents, Float[Array, "batch"]]:
    """Sample a Gaussian posterior whose precision is ``U U^T``, for an upper bidiagonal ``U``.

    Args:
      mean: The posterior mean.
      diagonal: The diagonal of ``U``.
      superdiagonal: The superdiagonal of ``U``. Its last step is unused.
      noise: Standard normal draws.
      length_scale: The length scale of the prior's Cauchy kernel, in steps.

    Returns:
      The sample, and an unbiased estimate of the KL divergence from the prior.
    """

    def substitute_forward(carry: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        step_noise, step_diagonal, step_superdiagonal = inputs
        deviation = (step_noise - carry) / step_diagonal
        return step_superdiagonal * deviation, deviation

    time_major = tuple(x.swapaxes(0, 1) for x in (noise, diagonal, superdiagonal))
    _, deviations = lax.scan(substitute_forward, 0 * mean[:, 0], time_major)
    deviations = deviations.swapaxes(0, 1)

    cholesky = _compute_prior_cholesky(mean.shape[1], length_scale)
    whitening_matrix = jnp.asarray(np.linalg.inv(cholesky))
    prior_log_scales = jnp.log(cholesky.diagonal())[:, None]
    whitened = jnp.einsum(
        "st,xbtl->xbsl", whitening_matrix, jnp.stack([mean, deviations]), precision="highest"
    )
    divergences = ((whitened**2).sum(0) - 1) / 2 + jnp.log(diagonal) + prior_log_scales
    return mean + deviations, divergences.sum((1, 2))


def _extract_patches(
    values: Float[Array, "batch time variables"], kernel_size: int
) -> Float[Array, "batch time kernel_size*variables"]:
    """Concatenate the `kernel_size` steps around each step, with zero padding at the ends."""
    batch_size, length, _ = values.shape
    padded = jnp.pad(values, ((0, 0), ((kernel_size - 1) // 2, kernel_size // 2), (0, 0)))
    indices = np.arange(length)[:, None] + np.arange(kernel_size)
    return padded[:, indices].reshape(batch_size, length, -1)


def _compute_prior_cholesky(length: int, length_scale: float) -> Float[np.ndarray, "time time"]:
    """Return the Cholesky factor of the Cauchy kernel's covariance over `length` steps."""
    times = np.arange(length) / length_scale
    squared_distances = np.subtract.outer(times, times) ** 2
    covariance = 1.005 / (1 + squared_distances) + 0.001 * np.eye(length)
    return np.linalg.cholesky(covariance)


def design(problem: Problem) -> tuple[GPVAE, SeriesRecipe]:
    """Create GP-VAE and its recipe for `problem`."""
    return GPVAE(), baseline_recipe(problem, 3e-3, "muon", (("divergence", 0.2),))
