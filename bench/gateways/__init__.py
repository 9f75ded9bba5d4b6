"""Installs and starts the gateways that are measured."""
