"""The built-in federated system, as torch functions with a leading trial dimension. No Flower or Ray."""
