"""Tests that today's code keeps what earlier releases offered and stored. They run those releases from git."""
