"""Making an app's folder of the modules in `forms`."""

import shutil
from pathlib import Path

FORMS = Path(__file__).with_name("forms")
PYPROJECT = """
[tool.flwr.app.components]
serverapp = "{form}:server"
clientapp = "{form}:client"

[tool.flwr.app.config]
noise = {noise}
rounds = {rounds}
"""


def app_folder(folder, form, *edits, noise=1.0, rounds=3):
    """Each edit is a file's name, a text in it, and what takes that text's place."""
    shutil.copytree(FORMS, folder, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "pyproject.toml").write_text(PYPROJECT.format(form=form, noise=noise, rounds=rounds))
    for name, old, new in edits:
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new))
    return folder
