"""Makes prometheus_client's metrics add up over all workers.

The library's own way keeps them in a folder. A full disk then kills the workers, and a killed supervisor leaves the
folder behind. So its class for a series' value is replaced by one that also writes to a table in shared memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import orjson
from prometheus_client import CollectorRegistry, Gauge, Metric, disable_created_metrics, values

from proxy.telemetry.tables import Table, Tables

_COMBINE: dict[str, Callable[[list[float]], float]] = {"livemin": min, "livemax": max}  # any other mode is a sum


class Registry(CollectorRegistry):
    """Collects this process's metrics, or after `share` those of all processes."""

    def __init__(self) -> None:
        super().__init__()
        self.own: Table | None = None
        self.found: dict[bytes, list[float]] = {}  # the values of each series in all tables, at the last scrape
        self._tables: list[Table] = []
        self._metrics: dict[str, Any] = {}

    def register(self, collector: Any) -> None:
        super().register(collector)
        self._metrics[collector.describe()[0].name] = collector

    def share(self, tables: Tables, own: int) -> None:
        """Counts in one of the tables from now on, and reads them all for a scrape."""
        disable_created_metrics()  # type: ignore[no-untyped-call]  # each worker would give another time
        self._tables, self.own = tables.all, tables.all[own]

    def forget_gauges(self, table: int) -> None:
        """Drops the gauges of a worker that has ended. Its counts stay."""
        if self._tables:
            self._tables[table].clear(lambda key: orjson.loads(key)[0] == "gauge")

    def drop(self, gauge: Gauge, label: str) -> None:
        """Takes away this process's value of one series of a gauge. A scrape shows it while another process has one."""
        gauge.labels(label).set(math.nan)
        gauge.remove(label)
        self.found = {key: found for key, found in self.found.items() if orjson.loads(key)[3] != [label]}

    def collect(self) -> Iterable[Metric]:
        found = defaultdict(list)
        for table in self._tables:
            for key, value in table.items():
                found[key].append(value)
        for key in found.keys() - self.found.keys():  # these series may be known only to other workers
            _, metric, _, labels = orjson.loads(key)
            if labels and metric in self._metrics:
                self._metrics[metric].labels(*labels)
        for key in self.found.keys() - found.keys():  # every worker has dropped these
            kind, metric, _, labels = orjson.loads(key)
            if labels and kind == "gauge" and metric in self._metrics:
                self._metrics[metric].remove(*labels)
        self.found = found
        return super().collect()


REGISTRY = Registry()


class _Value:
    """The value of one series. One that the table has no room for is still counted in this process."""

    _multiprocess = False

    def __init__(
        self, kind: str, metric: str, name: str, names: Sequence[str], labels: Sequence[str], *_: object, **options: str
    ) -> None:
        # A histogram's bucket has a last label of its own, which is not one of the metric's.
        is_bucket = kind == "histogram" and name.endswith("_bucket")
        self._key = orjson.dumps([kind, metric, *([labels[-1], labels[:-1]] if is_bucket else [name, labels])])
        self._combine = _COMBINE.get(options.get("multiprocess_mode", ""), sum)
        self._is_gauge = kind == "gauge"
        self._value = 0.0
        self._place: int | None = None

    def inc(self, amount: float) -> None:
        if self._place is None and REGISTRY.own:
            self._find_place(REGISTRY.own)
        self.set(self._value + amount)

    def set(self, value: float, timestamp: float | None = None) -> None:
        if table := REGISTRY.own:
            if self._place is None:
                self._find_place(table)
            if self._place is not None:
                table.numbers[self._place] = value
        self._value = value

    def get(self) -> float:
        found = REGISTRY.found.get(self._key)
        return self._combine(found) if found else self._value

    def get_exemplar(self) -> None:
        return None

    def _find_place(self, table: Table) -> None:
        """Finds the series in this process's table, and takes over the count of the worker that had the table."""
        self._place = table.place_of(self._key)
        if self._place is not None and not self._is_gauge:
            self._value += table.numbers[self._place]


values.ValueClass = _Value
