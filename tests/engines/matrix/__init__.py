"""The matrix: every check, for every family, on both real engines, with and without their parsers.

`python -m tests.engines.matrix --help` shows how to run it, and docs/matrix.md explains it.

    setups.py     the ways in which an engine is started, and the selection that CI runs
    checks/       what is asked, and what is expected
    exchange.py   one request, and its comparison with what is expected
    counting.py   the thinking and the counts, worked out from the ids that the model read and wrote
    excuses.py    when a failure is the engine's and not the proxy's
    run.py        runs the checks of one set-up
    report.py     stores and prints the results
"""
