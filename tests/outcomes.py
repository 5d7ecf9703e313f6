"""What tests read off a run."""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def kinds(result):
    return {finding.kind for finding in result.findings}
