"""Finding the primaries behind a URL, and examining each."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from redis.exceptions import AskError, ResponseError, SlotNotCoveredError

from redis_saver._io import faults, wire
from redis_saver._io.urls import Target
from redis_saver._ops.store import Store
from redis_saver._storage import keys
from redis_saver.cli.doctor import rights, settings
from redis_saver.cli.doctor.settings import Finding
from redis_saver.cli.errors import CommandError


class Report(NamedTuple):
    address: str
    findings: list[Finding]


class _Primary(NamedTuple):
    address: str
    client: Any
    key: str


def examine(target: Target, store: Store) -> list[Report]:
    key_prefix = store.options.prefix
    rule = rights.acl_rule(key_prefix, target.topology)
    reports = []
    with _explaining_faults(rule), target.client(is_async=False) as client:
        for primary in _primaries(target, client, key_prefix):
            try:
                findings = settings.judge(_facts(primary.client))
                findings += rights.check_rights(primary.client, primary.key, store.channel, rule)
            except faults.FAULTS as error:
                # One dead shard must not hide the state of the others.
                if target.topology != "cluster":
                    raise
                fix = "Start the node, or promote one of its replicas."
                findings = [Finding("connection", "problem", str(error), fix)]
            reports.append(Report(primary.address, findings))
    return reports


@contextlib.contextmanager
def _explaining_faults(rule: str) -> Iterator[None]:
    try:
        yield
    except faults.FAULTS as error:
        if "no permissions" in str(error):
            raise CommandError(
                f"Cannot connect ({error}). Fix: ACL SETUSER <user> {rule}"
            ) from None
        cause = str(error).rstrip(".")
        silence = CommandError(f"Redis did not answer ({cause}). Check the URL and the server.")
        raise faults.lasting(error, None) or silence from None


def _primaries(target: Target, client: Any, key_prefix: str) -> list[_Primary]:
    unused = [f"{key_prefix}:{{{n}}}:scratch:{keys.random_id()}" for n in range(keys.BUCKETS)]
    if target.topology == "standalone":
        _refuse_cluster_node(client, unused)
        return [_Primary(target.address.rpartition("/")[0], client, unused[0])]
    if target.topology == "sentinel":
        host, port = client.connection_pool.get_master_address()
        return [_Primary(f"{host}:{port}, the primary of {target.service}", client, unused[0])]
    try:
        key_on = {client.get_node_from_key(key).name: key for key in unused}
    except SlotNotCoveredError:
        raise CommandError("No node serves some slots. Run `redis-cli --cluster fix`.") from None
    return [
        # A node that serves none of the saver's keys still checks rights before it redirects.
        _Primary(node.name, client.get_redis_connection(node), key_on.get(node.name, unused[0]))
        for node in sorted(client.get_primaries(), key=lambda node: node.name)
    ]


def _refuse_cluster_node(client: Any, unused: list[str]) -> None:
    """INFO would tell, but may be denied."""
    pipeline = client.pipeline(transaction=False)
    for key in unused:
        pipeline.exists(key)
    for reply in pipeline.execute(raise_on_error=False):
        if isinstance(reply, AskError):
            raise CommandError(f"Wrong URL: {wire.explain_redirect(reply)}.")


def _facts(client: Any) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    with contextlib.suppress(ResponseError):
        facts |= client.info()
    with contextlib.suppress(ResponseError):
        for name in settings.CONFIG_NAMES:
            facts |= client.config_get(name)
    return facts
