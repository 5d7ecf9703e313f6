"""The shipped scenarios, installed as the package `fedsemi_scenarios`."""
