"""The probes that serve apps serve plug-in mechanisms too."""

import pytest
from outcomes import kinds

MECHANISMS = """
from fedsemi import plugins

class Sound(plugins.Central):
    def release(self, sums, round_, memory, rng):
        noise = self.noise(sums.vector.shape, memory, rng) * self.noise_multiplier * self.clip_norm
        return plugins.Release((sums.vector + noise) / self.divisor, memory)

    def noise(self, shape, memory, rng):
        return rng.normal(*shape)

class Little(Sound):
    def noise(self, shape, memory, rng):
        return rng.normal(*shape) / 2

class Tiled(Sound):
    def noise(self, shape, memory, rng):
        return rng.normal(shape[0], shape[1] // 2).repeat(1, 2)

class SameNoise(Sound):
    def initial_memory(self, parameters, rng):
        return {"noise": rng.normal(*parameters.shape)}

    def noise(self, shape, memory, rng):
        return memory["noise"]
"""


@pytest.mark.parametrize(
    ("name", "verdict", "found"),
    [
        ("Sound", "not-refuted", set()),
        ("Little", "refuted", {"noise"}),
        ("Tiled", "inconclusive", {"repeated-noise"}),
        ("SameNoise", "inconclusive", {"repeated-noise"}),
    ],
)
def test_a_mechanisms_fault_is_named_and_never_passes(audit, tmp_path, name, verdict, found):
    (tmp_path / "mechanisms.py").write_text(MECHANISMS)
    settings = {"privacy.mechanism": f"mechanisms:{name}", "audit.attacks": ["semi"], "audit.rounds": [1]}
    result = audit({"base": str(tmp_path), "audit.trials": 400} | settings)
    assert (result.verdict, kinds(result)) == (verdict, found)
