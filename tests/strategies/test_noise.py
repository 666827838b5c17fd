"""The samplers that privacy rests on, against SciPy's distributions and plain AES."""

import math

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from strategies.privacy import noise
from strategies.privacy.noise import Noise, Stream

UNLIKELY = 1e-3


def drawn(size, deviation=1.0, source=None):
    vector = torch.zeros(size, dtype=torch.float64)
    (source or Noise(0)).add(vector, deviation)
    return vector.numpy()


def test_a_stream_is_aes_of_successive_counters():
    key = bytes(range(16))
    counters = b"".join(counter.to_bytes(16) for counter in range(2, 52))
    stream = Stream(key)
    found = np.concatenate([stream.integers(count) for count in (3, 0, 96, 1)])
    assert found.tobytes() == Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)


def test_the_noise_is_gaussian_out_into_both_tails():
    values = drawn(20_000_001, deviation=3) / 3
    assert stats.kstest(values[-500_000:], stats.norm.cdf).pvalue > UNLIKELY
    edges = np.array([-np.inf, *np.arange(-4.75, 5, 0.25), np.inf])
    expected = len(values) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(values, edges)[0], expected).pvalue > UNLIKELY
    far = np.abs(values[np.abs(values) > 4])
    assert stats.kstest(far, stats.truncnorm(4, np.inf).cdf).pvalue > UNLIKELY


def test_the_two_numbers_of_a_pair_are_independent():
    cells = stats.norm.cdf(Noise(0).stream().normals(400_000).reshape(2, -1))
    counts, *_ = np.histogram2d(*cells, bins=20, range=[(0, 1)] * 2)
    assert stats.chisquare(counts.ravel()).pvalue > UNLIKELY


def test_normals_are_box_and_mullers_to_float64s_precision():
    radial, angular = Noise(0).stream().integers(20_000).reshape(2, -1) / 2.0**63
    points = np.sqrt(-2 * np.log(np.abs(radial))) * np.exp(1j * np.pi * angular)
    found = Noise(0).stream().normals(20_000)
    np.testing.assert_allclose(found, np.hstack([points.real, points.imag]), rtol=0, atol=1e-14)


def test_drawing_the_tail_again_keeps_the_distribution(monkeypatch):
    monkeypatch.setattr(noise, "_SMALLEST_UNIFORM", 0.5)
    assert stats.kstest(drawn(300_000), stats.norm.cdf).pvalue > UNLIKELY


def test_the_tail_has_no_end():
    class Unlucky(Stream):
        zeros = 100

        def integers(self, count):
            self.zeros -= 1
            return super().integers(count) * (self.zeros < 0)

    assert 50 < math.hypot(*Unlucky(bytes(16)).normals(2)) < 60


def test_no_number_comes_twice_within_a_draw_or_between_draws():
    values = np.hstack([drawn(100_001, source=Noise()) for _ in range(2)])
    assert len(np.unique(values)) == len(values)


def test_the_sum_is_rounded_once():
    vector = torch.linspace(-2, 2, 70_001)
    expected = (vector.double() + torch.from_numpy(drawn(len(vector), 0.5))).float()
    Noise(0).add(vector, 0.5)
    assert vector.equal(expected)


@pytest.mark.parametrize(("size", "rate"), [(4, 0.3), (3, 0.9), (1, 0.5)])
def test_every_subset_is_sampled_with_its_own_chance(size, rate):
    subsets = [sum(1 << i for i in Noise(0).poisson_sample(size, rate, n)) for n in range(5000)]
    members = np.bitwise_count(np.arange(1 << size))
    expected = 5000 * rate**members * (1 - rate) ** (size - members)
    assert stats.chisquare(np.bincount(subsets, minlength=1 << size), expected).pvalue > UNLIKELY


def test_a_sample_of_a_huge_population_is_binomial_in_size_and_evenly_spread():
    samples = [Noise(0).poisson_sample(10**12, 1e-9, number) for number in range(1000)]
    assert all(sample == sorted(set(sample)) for sample in samples)
    sizes = [len(sample) for sample in samples]
    assert np.mean(sizes) == pytest.approx(1000, abs=4)
    assert np.var(sizes) == pytest.approx(1000, rel=0.15)
    assert stats.kstest(np.hstack(samples) / 1e12, stats.uniform.cdf).pvalue > UNLIKELY


@pytest.mark.parametrize(("size", "rate", "chosen"), [(3, 1, [0, 1, 2]), (3, 0, []), (0, 0.5, [])])
def test_certain_samples(size, rate, chosen):
    assert Noise().poisson_sample(size, rate) == chosen
