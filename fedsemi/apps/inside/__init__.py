"""What runs in the app's own processes. It imports torch only where the app does."""

import os

# Flower reads these as it is imported, and otherwise calls its makers' hosts.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
