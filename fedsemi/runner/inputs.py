"""Reading a scenario's data and building its model."""

from fedsemi.data.dataset import Features
from fedsemi.data.split import Split, load_split
from fedsemi.models.assembly import Recipe, assemble
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.inputs import Inputs


class InputCache:
    """Keeps the latest data and frozen features, so that the cells of a sweep do not make them again."""

    def __init__(self) -> None:
        self._split: tuple[object, Split] | None = None
        self._computed: dict[str, Features] = {}

    def load(self, scenario: Scenario) -> Inputs:
        key = (scenario.data, scenario.base, scenario.seed)
        if self._split is None or self._split[0] != key:
            self._split, self._computed = None, {}
            self._split = key, load_split(scenario.data, scenario.base_folder, scenario.seed)
        private, record_level = scenario.mechanism.private, scenario.record_level
        recipe = Recipe(scenario.model, scenario.data, scenario.base_folder, scenario.seed, private, record_level)
        return Inputs(assemble(recipe, self._split[1]), self._computed)
