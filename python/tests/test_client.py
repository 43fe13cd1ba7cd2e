import asyncio
import inspect
import signal

import pytest
import trustme
from support import BINARY, LossyProxy, eventually, free_address

import shardwright
from shardwright import Client, Error, Group, Move, aio, shard_of_key


@pytest.mark.parametrize(
    ("key", "shards"),
    [
        ("foo", [7, 190, 548635]),
        ("{user:42}:cart", [9, 248, 392319]),
        ("{}foo", [5, 148, 633909]),
        ("é", [6, 159, 54756]),
    ],
)
def test_keys_hash_as_the_manual_says(key, shards):
    assert [shard_of_key(key, count) for count in (10, 256, 1_000_000)] == shards


def test_changes_reads_and_refusals(shardwright_controller):
    table = Client(f" http://{shardwright_controller.endpoint}/ ,").map("default")
    assert table.join({"a": ["a:1"], "b": Group("b:1, b:2", weight=4)}).version == 1
    assert table.query().groups["b"] == Group(["b:1", "b:2"], 4)
    plan = table.move(0, "b", dry_run=True, if_version=1)
    assert plan.moves == [Move(0, "a", "b")] and table.info().version == 1
    assert table.leave("a", reason="bye & so on").changed
    assert table.locate("k").servers == ["b:1", "b:2"]
    assert table.settled().healthy
    for code, call in [
        ("version_conflict", lambda: table.rebalance(if_version=0)),
        ("invalid", lambda: table.rebalance(dryrun=True)),
        ("not_found", lambda: table.update("nobody", weight=2)),
        ("invalid", lambda: shardwright_controller.client.map("a/b").info()),
        ("invalid", lambda: Client(["no-port"])),
        ("unavailable", lambda: Client([free_address()], timeout=0.2).maps()),
    ]:
        with pytest.raises(Error) as raised:
            call()
        assert raised.value.code == code


def test_a_change_whose_reply_is_lost_runs_once(shardwright_controller):
    proxy = LossyProxy(shardwright_controller.endpoint)
    table = Client([free_address(), proxy.address]).map("default")
    proxy.lose = lambda: proxy.lost < 3
    outcome = table.join({"a": []})
    assert (proxy.lost, outcome.changed, outcome.version) == (3, True, 1)

    proxy.lose = lambda: True
    with pytest.raises(Error) as raised:
        Client([proxy.address], timeout=0.5).map("default").leave("a")
    assert raised.value.is_outcome_unknown
    proxy.close()


def test_a_watch_and_a_router_go_on_across_a_restart(spawn):
    address = free_address()
    node = spawn(BINARY, "controller", "--listen", address)
    table = Client([address], timeout=60).map("default")
    with table.watch() as watch, table.router() as router:
        table.join({"a": ["a:1"]})
        assert next(watch).version == 1
        eventually(lambda: router.route("k").servers == ("a:1",))
        node.kill()
        assert router.route("k").holder == "a" and router.route_shard(-1).holder is None
        node.start()
        table.join({"b": ["b:1"]})
        table.leave(["a"])
        assert [next(watch).version for _ in range(2)] == [2, 3]
        eventually(lambda: router.route("k").servers == ("b:1",))
        table.delete()
        with pytest.raises(Error):
            next(watch)
    assert list(watch) == []


def test_tls_and_a_token_that_is_rotated(spawn, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "node.pem")
    issued.private_key_pem.write_to_path(tmp_path / "node.key")
    tokens, token = tmp_path / "tokens.toml", tmp_path / "token"
    tokens.write_text("[tokens.t]\nrole = 'admin'\nsecret = 'old'")
    token.write_text("\ufeffold\r\n")
    address = free_address()
    flags = "--tls-ca ca.pem --tls-cert node.pem --tls-key node.key --tokens-file"
    node = spawn(BINARY, "controller", "--listen", address, *flags.split(), tokens)
    ca = tmp_path / "ca.pem"
    client = Client([address], token_file=token, tls_ca=ca, timeout=60)
    with client.map("default").watch() as watch:
        tokens.write_text("[tokens.t]\nrole = 'admin'\nsecret = 'new'")
        node.signal(signal.SIGHUP)

        def is_refused():
            try:
                client.maps()
            except Error as error:
                return error.code == "unauthenticated"

        eventually(is_refused)
        token.write_text("new")
        client.map("default").join({"a": []})
        assert next(watch).actor == "t"
    with pytest.raises(Error, match="CERTIFICATE_VERIFY_FAILED"):
        trustme.CA().cert_pem.write_to_path(ca)
        Client([address], token="new", tls_ca=ca, timeout=0.3).maps()


def test_asyncio_has_the_same_api(shardwright_controller):
    for name in ("Client", "Map", "Watch", "Worker"):
        public = [
            {it for it in dir(getattr(module, name)) if not it.startswith("_")}
            for module in (shardwright, aio)
        ]
        assert public[0] == public[1]
    assert inspect.iscoroutinefunction(aio.Map.join)

    async def main():
        table = aio.Client([shardwright_controller.endpoint]).map("default")
        async with await table.watch() as watch:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(watch), 0.05)
            await table.join({"a": []})
            assert (await anext(watch)).version == 1
        assert (await table.settled()).holders == ["a"] * 10

    asyncio.run(main())
