"""Tests of what a client gets, over sockets."""
