"""Node 0 listens only where the others reach it. Loopback's many addresses stand for interfaces."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from jaxrig.cluster import rendezvous
from jaxrig.cluster.launchers import one_per_host
from support import config_of, free_port

FOREIGN = "203.0.113.7"  # reserved for documents; it is only ever tried with bind()


@pytest.fixture
def names(monkeypatch):
    table, resolve = {}, socket.getaddrinfo

    def look_up(name, *more, **options):
        return [row for each in table.get(name, [name]) for row in resolve(each, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return table


@pytest.mark.parametrize(
    ("resolved", "hosts", "expected"),
    [
        (["127.0.1.1"], 2, []),
        (["127.0.1.1"], 1, ["127.0.1.1"]),
        ([FOREIGN], 2, []),
        (["0.0.0.0"], 2, []),
        ([], 2, []),
        (["127.0.0.2", FOREIGN, "127.0.0.3"], 1, ["127.0.0.2", "127.0.0.3"]),
    ],
)
def test_a_name_counts_only_for_addresses_that_the_others_can_use(names, resolved, hosts, expected):
    names["node0"] = resolved
    assert rendezvous.to_listen_at("node0", hosts) == expected


def test_after_the_meeting_only_the_address_that_was_reached_listens(names):
    names["node0"], port = ["127.0.1.1"], free_port()
    launch = config_of("launch.join_seconds=10").launch

    def join(index, address):
        cluster = replace(one_per_host("launch.nodes", 2, index, address), port=port)
        peers = rendezvous.meet(cluster, launch)
        found = rendezvous.coordinator_address(address, peers)
        peers.close()
        return found

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(join, (0, 1), ("node0", "127.0.0.2")))
    assert found == ["127.0.0.2", "127.0.0.2"]
    assert rendezvous.bind_host(found[0]) == "127.0.0.2"
    socket.create_connection(("127.0.0.2", port)).close()
    rendezvous.listen("127.0.0.3", port).close()  # a listener on all interfaces would hold it
