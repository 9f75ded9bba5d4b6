"""Runs real coding agents against the proxy, with no access to this machine's network, settings or files.

install.py                the agents' releases, from npm
clients.py                how to set up and start each agent, its tools, and how to read its output
isolation.py, inside.py   the namespaces that an agent runs in, from outside and from inside
relay.py                  passes connections on, into a namespace or to an engine that can be lost
task.py                   the turns that the puppet plays
"""
