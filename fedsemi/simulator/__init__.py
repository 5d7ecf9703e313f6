"""The built-in subject: a federated system as torch functions with a leading trial dimension."""
