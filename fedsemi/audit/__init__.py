"""The auditor: canaries, attacks and methods. It knows nothing of what it audits."""
