"""Flower looks for an app's components within the app's own files."""

from fedsemi.runner import flower_apps as apps

server_app = apps.server_app
client_app = apps.client_app
