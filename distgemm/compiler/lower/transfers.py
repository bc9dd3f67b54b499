"""One rank's operations for the three phases of a move: reduce, route and replicate."""

from typing import NamedTuple

from distgemm.compiler.schedule.moves import Delivery, Move, Reduction, Shares
from distgemm.ir.buffers import BufferId, Use
from distgemm.ir.builder import Builder, LocalTile, run_of
from distgemm.ir.operations import Collective, Exchange, Queue
from distgemm.layout.distribution import Distribution
from distgemm.layout.indices import Region, intersect, lengths, volume
from distgemm.layout.view import Order, View
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import Operand
from distgemm.problem.precision import addend_type
from distgemm.problem.refs import Ref

# These are used on the transfer queue alone, so all arrays share them.
_SEND, _RECEIVE, _GATHER = BufferId(Use.SEND), BufferId(Use.RECEIVE), BufferId(Use.GATHER)


class _CollectiveBuffer(NamedTuple):
    """The flat run that an all-gather fills or a reduce-scatter reads: one equally long slot for each member."""

    run: Ref
    slots: list[LocalTile]
    slot_length: int
    is_in_place: bool  # whether the run is the array itself, so that nothing is packed

    def slot_run(self, place: int) -> Ref:
        return run_of(self.run, self.run.view.offset + place * self.slot_length, self.slot_length)


class MoveEmitter:
    """Emits the moves of one array, as messages of one type with one order of axes."""

    def __init__(self, builder: Builder, type_: ElementType, order: Order) -> None:
        self.builder, self.rank, self.type, self.order = builder, builder.rank, type_, order

    def reduce(
        self, reduction: Reduction, addends: LocalTile | None, buffer: BufferId, into: LocalTile | None = None
    ) -> LocalTile | None:
        """Sums `addends`, which are workspace and get overwritten. Returns what holds this rank's share of the sums.

        That is `into` if the collective can write there.
        """
        members, mine = reduction.shares.group(self.rank), reduction.result.region(self.rank)
        if len(members) == 1 or addends is None:
            return addends
        direct = self._flat(into, mine) if volume(mine) else None
        if reduction.everywhere or reduction.shares.rooted[self.rank]:
            sums = self._reduce_whole(reduction, members, addends, buffer, direct)
        else:
            direct = direct if volume(mine) == reduction.shares.largest[self.rank] else None  # else padding follows
            sums = self._reduce_scatter(reduction.shares, members, addends, buffer, direct)
        return (into if direct else sums) if volume(mine) else None

    def _reduce_whole(
        self, reduction: Reduction, members: tuple[int, ...], addends: LocalTile, buffer: BufferId, direct: Ref | None
    ) -> LocalTile:
        """An all-reduce, or a reduce to the one member that has a share."""
        sums, send = addends, self._flat(addends, addends.region)
        if send is None:
            sums, send = self._packed(buffer, addends.region)
            self.builder.copy(addends, sums, addends.region)
        receive = (direct or send) if volume(reduction.result.region(self.rank)) else None
        kind, root = ("all_reduce", 0) if reduction.everywhere else ("reduce", reduction.shares.root(members))
        self.builder.emit(Collective(kind, members, send, receive, root), Queue.TRANSFER)
        return sums

    def _reduce_scatter(
        self, shares: Shares, members: tuple[int, ...], addends: LocalTile, buffer: BufferId, direct: Ref | None
    ) -> LocalTile:
        sent, place = self._collective_buffer(addends, shares, members, buffer), members.index(self.rank)
        for slot in [] if sent.is_in_place else sent.slots:
            self.builder.copy(addends, slot, slot.region)
        receive = direct or sent.slot_run(place)
        self.builder.emit(Collective("reduce_scatter", members, sent.run, receive), Queue.TRANSFER)
        return sent.slots[place]

    def deliver(self, delivery: Delivery, source: LocalTile | None, dest: LocalTile | None) -> None:
        """Fills this rank's wanted region of `dest`, which may be `source` itself."""
        shares = delivery.replication
        members = shares.group(self.rank) if shares else (self.rank,)
        if shares is None or dest is None or len(members) == 1:
            self._route(delivery, source, dest)
        elif shares.rooted[self.rank]:
            self._route(delivery, source, dest)
            self._broadcast(members, shares.root(members), dest, shares.whole.region(self.rank))
        else:
            self._route_and_all_gather(delivery, shares, members, source, dest)

    def _route_and_all_gather(
        self, delivery: Delivery, shares: Shares, members: tuple[int, ...], source: LocalTile | None, dest: LocalTile
    ) -> None:
        gathered, place = self._collective_buffer(dest, shares, members, _GATHER), members.index(self.rank)
        own = gathered.slots[place]
        self._route(delivery, source, dest if gathered.is_in_place else own)
        self.builder.emit(Collective("all_gather", members, gathered.slot_run(place), gathered.run), Queue.TRANSFER)
        has_own_already = source == dest and delivery.kept[self.rank] == volume(own.region)
        for slot in [] if gathered.is_in_place else gathered.slots:
            if not (slot is own and has_own_already):
                self.builder.copy(slot, dest, slot.region)

    def _broadcast(self, members: tuple[int, ...], root: int, dest: LocalTile, region: Region) -> None:
        is_root = members[root] == self.rank
        carrier, run = dest, self._flat(dest, region)
        if run is None:
            carrier, run = self._packed(_GATHER, region)
        if is_root:
            self.builder.copy(dest, carrier, region)
        send, receive = (run, None) if is_root else (None, run)
        self.builder.emit(Collective("broadcast", members, send, receive, root), Queue.TRANSFER)
        if not is_root:
            self.builder.copy(carrier, dest, region)

    def _route(self, delivery: Delivery, source: LocalTile | None, dest: LocalTile | None) -> None:
        """Copies what stays on this rank, and sends and receives the rest."""
        start, end = delivery.start.region(self.rank), delivery.end.region(self.rank)
        if source and dest:
            self.builder.copy(source, dest, intersect(start, end))
        if not delivery.routes:
            return
        sends, packed = self._messages(source, _SEND, self._parts(start, delivery.end))
        receives, unpacked = self._messages(dest, _RECEIVE, self._parts(end, delivery.start))
        for message in packed:
            assert source is not None
            self.builder.copy(source, message, message.region)
        self.builder.emit(Exchange(sends, receives), Queue.TRANSFER)
        for message in unpacked:
            assert dest is not None
            self.builder.copy(message, dest, message.region)

    def _parts(self, mine: Region, others: Distribution) -> list[tuple[int, Region]]:
        """Each other rank that has some of `mine`, and that part."""
        peers = [peer for peer in others.touching(mine) if peer != self.rank]
        return [(peer, intersect(mine, others.region(peer))) for peer in peers]

    def _messages(
        self, tile: LocalTile | None, buffer: BufferId, parts: list[tuple[int, Region]]
    ) -> tuple[tuple[tuple[int, Ref], ...], list[LocalTile]]:
        """A run for each peer, and those of them that go through the buffer."""
        runs, staged, offset = [], [], 0
        for peer, part in parts:
            run = self._flat(tile, part)
            if run is None:
                slot, run = self._packed(buffer, part, offset)
                staged.append(slot)
                offset += volume(part)
            runs.append((peer, run))
        return tuple(runs), staged

    def _flat(self, tile: LocalTile | None, part: Region) -> Ref | None:
        return tile.flat(part, self.type, self.order) if tile else None

    def _packed(self, buffer: BufferId, part: Region, offset: int = 0) -> tuple[LocalTile, Ref]:
        tile = self.builder.scratch(buffer, self.type, part, self.order, offset)
        return tile, run_of(tile.ref, offset, volume(part))

    def _collective_buffer(
        self, tile: LocalTile, shares: Shares, members: tuple[int, ...], buffer: BufferId
    ) -> _CollectiveBuffer:
        """The tile itself if its shares lie in their slots already, or else the buffer."""
        program, length = self.builder.program, int(shares.largest[self.rank])
        regions = [shares.parts.region(member) for member in members]
        in_place = self._run_in_place(tile, regions, length)
        run = in_place or Ref(buffer.name, self.type, View(0, (length * len(regions),), (1,)))
        if in_place is None:
            program.reserve(buffer, run)
        elif run.buffer in program.buffers:
            program.reserve(program.buffers[run.buffer].id, run)
        slots = [
            LocalTile(run.seen_as(View.dense(lengths(region), self.order, run.view.offset + place * length)), region)
            for place, region in enumerate(regions)
        ]
        return _CollectiveBuffer(run, slots, length, in_place is not None)

    def _run_in_place(self, tile: LocalTile, regions: list[Region], length: int) -> Ref | None:
        if not (first := self._flat(tile, regions[0])):
            return None
        start, total = first.view.offset, sum(map(volume, regions))
        # Padding after the last share is harmless only at the end of a workspace buffer, which can grow.
        can_grow = tile.ref.buffer in self.builder.program.buffers and tile.ref.view.size == total
        if length * len(regions) != total and not can_grow:
            return None
        for place, region in enumerate(regions):
            if volume(region) and not ((run := self._flat(tile, region)) and run.view.offset == start + place * length):
                return None
        return run_of(first, start, length * len(regions))


def _stored_like(tile: LocalTile, other: Ref) -> LocalTile:
    """Copies between host and device move bytes, so both sides agree on conjugation."""
    return LocalTile(tile.ref._replace(conjugated=other.conjugated), tile.region)


def own_piece(builder: Builder, operand: Operand, copied: bool = False) -> LocalTile | None:
    """This rank's piece of the operand, or a snapshot of it."""
    ref = operand.refs[builder.rank]
    if ref is None:
        return None
    piece = LocalTile(ref, operand.distribution.region(builder.rank))
    if not copied:
        return piece
    buffer = BufferId(Use.SNAPSHOT, operand.name)
    snapshot = _stored_like(builder.scratch(buffer, ref.type, piece.region, operand.order, 0, ref.on_host), ref)
    builder.copy(piece, snapshot, piece.region)
    return snapshot


def fetch(
    builder: Builder, operand: Operand, own: LocalTile | None, move: Move, slot: int, into: LocalTile | None = None
) -> LocalTile | None:
    """Emits a move, and returns what holds this rank's wanted region: `into`, or else a strided view."""
    read, wanted = move.read.region(builder.rank), move.delivery.wanted.region(builder.rank)

    def scratch(use: Use, type_: ElementType, region: Region) -> LocalTile:
        return builder.scratch(BufferId(use, operand.name, slot), type_, region, operand.order)

    source = own if volume(read) else None
    if source and source.ref.on_host:
        uploaded = _stored_like(scratch(Use.UPLOAD, source.ref.type, read), source.ref)
        builder.copy(source, uploaded, read, Queue.UPLOAD)
        source = uploaded
    if source and move.reduction:
        addends = scratch(Use.ADDENDS, addend_type(operand.stored), read)
        builder.copy(source, addends, read)
        summing = MoveEmitter(builder, addends.ref.type, operand.order)
        source = summing.reduce(move.reduction, addends, BufferId(Use.REDUCE, operand.name, slot))

    dest = into
    if into is None and volume(wanted):
        is_here = source and source.ref.type is operand.type and source.view(wanted)
        dest = source if is_here else scratch(Use.TILE, operand.type, wanted)
    MoveEmitter(builder, operand.type, operand.order).deliver(move.delivery, source, dest)
    return dest


def result_store(builder: Builder, result: Operand, region: Region, zone: int, slot: int) -> LocalTile | None:
    """Where `region` of the result is assembled: in the caller's array, or beside it on the device."""
    ref = result.refs[builder.rank]
    if ref is None or not volume(region):
        return None
    if not ref.on_host:
        return LocalTile(ref._replace(zone=zone), result.distribution.region(builder.rank))
    return _stored_like(builder.scratch(BufferId(Use.DOWNLOAD, result.name, slot), ref.type, region, result.order), ref)


def loaded_result_store(builder: Builder, result: Operand, region: Region, zone: int, slot: int) -> LocalTile | None:
    """A store in which `region` is a strided view, and holds what the caller's array does."""
    ref = result.refs[builder.rank]
    if ref is None or not volume(region):
        return None
    own = LocalTile(ref._replace(zone=zone), result.distribution.region(builder.rank))
    if not ref.on_host and own.view(region):
        return own
    store = _stored_like(
        builder.scratch(BufferId(Use.DOWNLOAD, result.name, slot), ref.type, region, result.order), ref
    )
    builder.copy(own, store, region, Queue.UPLOAD if ref.on_host else Queue.COMPUTE)
    return store


def write_back(builder: Builder, result: Operand, store: LocalTile | None, zone: int) -> None:
    """Copies a store that lies beside the caller's array into it."""
    ref = result.refs[builder.rank]
    if store and ref and store.ref.buffer != ref.buffer:
        dest = LocalTile(ref._replace(zone=zone), result.distribution.region(builder.rank))
        builder.copy(store, dest, store.region, Queue.DOWNLOAD if ref.on_host else Queue.COMPUTE)
