"""Storing a checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    get_checkpoint_metadata,
)

from redis_saver._format import keys
from redis_saver._format.pieces import LINK, Piece, new_parent, reference
from redis_saver._format.records import (
    NO_CHANNEL,
    Chains,
    CheckpointRecord,
    Manifest,
    split_fields,
    split_metadata,
)
from redis_saver._format.serializer import Serializer
from redis_saver._format.values import Kind, Value, Values
from redis_saver._io.effects import Op
from redis_saver._langgraph import private, steps
from redis_saver._langgraph.configs import config_of, configurable, namespace_of
from redis_saver._langgraph.credentials import without_credentials
from redis_saver._scripts import writing
from redis_saver._scripts.refusals import refusal
from redis_saver._threads import retention, transcripts
from redis_saver._threads.read import read_page
from redis_saver._threads.storing import store_value, tagged, too_large
from redis_saver._threads.writer import Writer
from redis_saver.errors import LimitExceededError


def _metadata_to_store(config: RunnableConfig, metadata: Any) -> CheckpointMetadata:
    settings = configurable(config)
    harmless = without_credentials(settings)
    # A wrapper may have copied the settings already, as that of LangGraph's Agent Server does.
    if len(harmless) < len(settings):
        hidden = settings.keys() - harmless.keys()
        metadata = {k: v for k, v in metadata.items() if k not in hidden or v != settings[k]}
    return get_checkpoint_metadata({**config, "configurable": harmless}, metadata)


def put(
    writer: Writer,
    serializer: Serializer,
    config: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
    *,
    updates: str | None = None,
    discards: Collection[str] = (),
) -> Op[RunnableConfig]:
    """Store a checkpoint as the child of the one that `config` names, and return its config.

    For the copy of an update, `updates` is the id of the nearest ancestor that its source has kept.
    A copy `discards` its parent's writes to those delta channels in which its source does.
    """
    settings = configurable(config)
    parent_id = settings.get("checkpoint_id")
    operation = _Put(
        writer,
        Values(serializer, writer.cached),
        namespace_of(settings),
        str(parent_id) if parent_id else None,
        checkpoint,
        _metadata_to_store(config, metadata),
        new_versions,
    )
    operation.updates, operation.discards = updates, discards
    writer.note_run_id(operation.metadata)
    try:
        yield from writer.writing(
            operation.ns,
            serializer.reader,
            operation.perform(),
            operation.parent_key,
            is_child=True,
        )
    except LimitExceededError:
        yield from writer.withdraw_refused(operation.parent_key)
        raise
    return config_of(writer.thread.id, operation.ns, checkpoint["id"])


class _Put:
    """Takes one checkpoint to Redis, sending only what its parent lacks."""

    def __init__(
        self,
        writer: Writer,
        values: Values,
        ns: str,
        parent_id: str | None,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> None:
        self.writer, self.values, self.ns = writer, values, ns
        self.checkpoint, self.metadata, self.new_versions = checkpoint, metadata, new_versions
        self.key = keys.checkpoint_key(ns, checkpoint["id"])
        self.parent_id = parent_id
        has_parent = parent_id and parent_id != checkpoint["id"]
        self.parent_key = keys.checkpoint_key(ns, parent_id) if parent_id and has_parent else None
        self.updates: str | None = None
        self.discards: Collection[str] = ()
        self._unchanged: set[str] = set()
        """The channels that are at their parent's version."""

    def perform(self) -> Op[None]:
        writer = self.writer
        parent = writer.manifests.get(self.parent_key or "") or (yield from self._predecessor())
        writes = transcripts.writes_in(self.checkpoint["channel_values"])
        may_be_replay = (
            not writer.has_read or self.key in writer.manifests or self.key in writer.continued
        )
        if writes and may_be_replay and (stored := (yield from self._manifest(self.key))):
            yield from transcripts.check_replay(writer, self.values.lists, self.ns, writes, stored)
            return
        values = self._store_values(parent, writes)
        for _ in range(3):
            appends: Sequence[transcripts.Append] = ()
            if writes:
                appends = yield from transcripts.plan_appends(
                    writer, self.values.lists, self.ns, writes, self.new_versions, parent
                )
            if (yield from self._send(parent, values, appends)):
                return
            writer.transcripts.clear()
        raise refusal("conflict", writer.thread.id)

    def _check_size(self, channel: str, size: int, size_before: int) -> None:
        """Refuse a value that grows past the limit. One that is past it can always shrink."""
        if size > max(size_before, self.writer.session.options.max_value_size):
            if self.parent_key:
                self.writer.refused[self.parent_key] = channel
            raise too_large(self.writer, f"the value of channel {channel!r}", size)

    def _predecessor(self) -> Op[Manifest | None]:
        """Find the parent or, for an update that copies a checkpoint, the one that it copies."""
        if self.metadata.get("source") == "fork":
            for read in list(self.writer.manifests.values()):
                if read.versions == self.checkpoint["channel_versions"]:
                    return read
        return (yield from self._manifest(self.parent_key)) if self.parent_key else None

    def _manifest(self, key: str) -> Op[Manifest | None]:
        """Look up a checkpoint. A run knows its parent, but a direct call has to read it."""
        writer = self.writer
        if known := writer.manifests.get(key):
            return known
        page, _ = yield from read_page(
            writer.session, writer.thread, writer.cached.latest, keys=[key]
        )
        if not page.found:
            return None
        manifest = page.manifest(page.record(page.found[0]))
        for channel, value in manifest.values.items():
            if value.is_shared and channel in self.new_versions:
                page.learn(self.values, value)
        writer.cached.note_checkpoint(manifest.pieces(), is_root=False)
        return manifest

    def _store_values(
        self, parent: Manifest | None, writes: Mapping[str, private.TranscriptWrite]
    ) -> dict[str, Value]:
        given = self.checkpoint["channel_values"]
        values: dict[str, Value] = {}
        if parent:
            versions, before = self.checkpoint["channel_versions"], parent.versions
            self._unchanged = {
                name for name, v in versions.items() if v is not None and v == before.get(name)
            }.difference(self.new_versions)
            values = {name: v for name, v in parent.values.items() if name in self._unchanged}
        for channel, value in given.items():
            if write := writes.get(channel):
                values[channel] = Value(Kind.TRANSCRIPT, [write.transcript_id, write.head])
            elif channel not in values and not (parent and self._stays_empty(channel, parent)):
                previous = parent.values.get(channel) if parent else None
                stored = values[channel] = store_value(
                    self.values, channel, value, previous, note=True
                )
                # A snapshot holds writes that were counted as they came.
                if type(value) is not private.DeltaSnapshot:
                    self._check_size(channel, stored.size, previous.size if previous else 0)
        return values

    def _stays_empty(self, channel: str, parent: Manifest) -> bool:
        """Tell whether to leave a value out. Not a former delta channel's, which ends its chain."""
        return channel in self._unchanged and not parent.chains.get(channel)

    def _chains(
        self, parent: Manifest | None, values: Mapping[str, Value]
    ) -> tuple[Chains, dict[str, Piece]]:
        """Return the delta channels, and a link for each that has no value here."""
        channels = steps.delta_channels(self.checkpoint["channel_values"], self.metadata)
        chains: Chains = dict.fromkeys([*channels, *(parent.chains if parent else ())])
        links = {}
        for channel in chains:
            if channel in values or channel not in self.checkpoint["channel_versions"]:
                continue
            inherited = parent.chains.get(channel) if parent else None
            is_unchanged = self.writer.has_read and channel in self._unchanged
            if inherited and (is_unchanged or channel in self.discards):
                # The parent added nothing to this channel, so it need not be kept for it.
                chains[channel], links[channel] = inherited, reference(inherited[0])
            elif parent and self.parent_key:
                held = [self.parent_key, *(inherited[:1] if inherited else ())]
                links[channel] = new_parent(LINK, [reference(field) for field in held])
                chains[channel] = links[channel].id, self.parent_key
            elif self.parent_key and self.writer.has_read:
                raise refusal("pruned", self.writer.thread.id)
        return chains, links

    def _send(
        self,
        parent: Manifest | None,
        values: dict[str, Value],
        appends: Sequence[transcripts.Append],
    ) -> Op[bool]:
        """Commit the checkpoint. Return False if a transcript has moved since it was read."""
        writer, serializer, checkpoint = self.writer, self.values.serializer, self.checkpoint
        chains, links = self._chains(parent, values)
        metadata, texts = split_metadata(self.metadata, self.values)
        size = len(metadata[1]) + sum([leaf.size for leaf in texts])
        if size > writer.session.options.max_value_size:
            raise too_large(writer, "the checkpoint's metadata", size)
        record = CheckpointRecord(
            checkpoint["id"],
            self.ns,
            self.parent_id,
            *split_fields(checkpoint, serializer),
            metadata,
            {channel: value.to_record() for channel, value in values.items()},
            chains,
            self.values.spares(self.ns),
            [leaf.id for leaf in texts],
        )
        refs = [(channel, piece) for channel, value in values.items() for piece in value.pieces]
        refs += [(NO_CHANNEL, leaf) for leaf in texts]
        for channel, value in values.items():
            if value.kind == Kind.TRANSCRIPT:
                refs.append((channel, reference(keys.transcript_key(self.ns, value.data[0]))))
        held = list(links.values())
        tips = [append.after.tip for append in appends if append.after.tip]
        for append in appends:
            if append.after.size > writer.session.options.max_value_size:
                before = yield from transcripts.size_in(writer, self.ns, parent, append.channel)
                self._check_size(append.channel, append.after.size, before)
        args = self._place(parent)
        args["refs"] = tagged(refs)
        if held:
            args["links"] = " ".join(link.id for link in held)
            args["needs"] = [keys.channel_tag(c) for c, link in links.items() if link.payload]
            args["shares_chain"] = steps.is_shared_namespace(self.ns)
        if appends:
            args["transcripts"] = [append.to_args() for append in appends]
            args["tips"] = " ".join(tip.id for tip in tips)
        about = {
            "namespace": self.ns,
            "checkpoint_id": checkpoint["id"],
            "step": self.metadata.get("step"),
            "source": self.metadata.get("source"),
        }
        if self.parent_key:
            writer.continued.add(self.parent_key)
        roots = [*(piece for _, piece in refs), *held, *tips]
        script = partial(writing.put, args)
        reply = yield from writer.send(
            script, record.pack(), roots, about, carrying=self.parent_key
        )
        if reply.status == "stale":
            return False
        if reply.status != "ok":
            raise writer.refusal(reply)
        self._note(Manifest(dict(checkpoint["channel_versions"]), values, chains, texts), appends)
        if not self.ns:
            writer.is_at_end = not args["unfinished"] and steps.shows_next_step(checkpoint)
        if reply.untidy or reply.wakes:
            yield from retention.tidy_after_write(writer.session, writer.thread, args["ns"], reply)
        return True

    def _place(self, parent: Manifest | None) -> writing.PutArgs:
        """Say where the checkpoint stands in its thread, and in its turn."""
        writer, checkpoint, ns = self.writer, self.checkpoint, keys.namespace_key(self.ns)
        args: writing.PutArgs = {"key": self.key, "ns": ns, "parent": self.parent_key, "refs": ""}
        if self.updates:
            args["updates"] = keys.checkpoint_key(self.ns, self.updates)
        if not self.ns:
            args["unfinished"] = steps.has_next_step(checkpoint)
            source, versions = self.metadata.get("source"), parent.versions if parent else {}
            if steps.begins_turn(checkpoint, versions, lambda: source):
                args["begins_turn"] = True
            if writer.is_at_end is None:
                args["restarts"] = not writer.has_read or steps.restarts(
                    checkpoint, source, versions
                )
        elif owner := steps.owning_checkpoint(self.ns, self.metadata):
            args["owner"] = keys.checkpoint_key(*owner)
        if writer.has_read and not writer.is_run:
            shared = [steps.shared_namespace(self.ns, node) for node in steps.due_nodes(checkpoint)]
            args["resumes"] = " ".join(map(keys.namespace_key, shared))
        if writer.turn and (self.ns, self.metadata.get("step")) in writer.turn.pausing:
            args["pauses"] = True
        if writer.progress:
            is_result = not (writer.is_run and self.ns)
            # In exit mode an empty checkpoint can come before the one with the input.
            has_input = not writer.is_run or (is_result and bool(checkpoint["channel_versions"]))
            args["progress"] = writer.progress.of_checkpoint(
                self.parent_key, has_input=has_input, result=self.key if is_result else None
            )
        return args

    def _note(self, manifest: Manifest, appends: Sequence[transcripts.Append]) -> None:
        writer = self.writer
        for append in appends:
            transcripts.note(writer, append.name, append.after)
        if self.parent_key and not steps.is_shared_namespace(self.ns):
            writer.manifests.pop(self.parent_key, None)
        writer.note_manifest(self.key, manifest, self.ns, self.checkpoint["channel_values"])
        writer.cached.note_checkpoint(manifest.pieces(), is_root=not self.ns)
