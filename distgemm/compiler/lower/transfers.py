"""One rank's operations for the phases of a move."""

from distgemm.compiler.schedule.moves import Delivery, Move, Reduction, Sharing
from distgemm.ir.operations import Collective, Exchange, Queue, Ref
from distgemm.ir.program import Builder, LocalTile, run_of
from distgemm.layout.distribution import Distribution
from distgemm.layout.indices import Region, intersect, lengths, volume
from distgemm.layout.view import Order, View
from distgemm.problem.elements import ElementType
from distgemm.problem.operands import Operand
from distgemm.problem.precision import addend_type


class Mover:
    """Moves one array, as messages of one type with one order of axes.

    The buffers "send", "receive" and "spread" are used on the transfer queue alone, so all arrays share them.
    """

    def __init__(self, builder: Builder, type_: ElementType, order: Order) -> None:
        self.builder, self.rank, self.type, self.order = builder, builder.rank, type_, order

    def _flat(self, held: LocalTile | None, part: Region) -> Ref | None:
        return held.flat(part, self.type, self.order) if held else None

    def _packed(self, name: str, part: Region, offset: int = 0) -> tuple[LocalTile, Ref]:
        held = self.builder.scratch(name, self.type, part, self.order, offset)
        return held, run_of(held.ref, offset, volume(part))

    def _line_up(
        self, held: LocalTile, shares: list[Region], piece: int, name: str
    ) -> tuple[list[LocalTile], Ref, bool]:
        """A slot of `piece` elements for each share, the run of all slots, and whether it is `held` itself."""
        whole_run = None
        if first := self._flat(held, shares[0]):
            start = first.view.offset
            fits = piece * len(shares) == sum(map(volume, shares)) or (
                held.ref.buffer in self.builder.program.buffers and held.ref.view.size == sum(map(volume, shares))
            )
            runs = ((index, self._flat(held, share)) for index, share in enumerate(shares) if volume(share))
            if fits and all(run and run.view.offset == start + index * piece for index, run in runs):
                whole_run = run_of(first, start, piece * len(shares))
        in_place = whole_run is not None
        whole_run = whole_run or Ref(name, self.type, View(0, (piece * len(shares),), (1,)))
        if not in_place or whole_run.buffer in self.builder.program.buffers:
            self.builder.program.reserve(whole_run)
        start = whole_run.view.offset
        slots = [
            LocalTile(whole_run.seen_as(View.dense(lengths(share), self.order, start + index * piece)), share)
            for index, share in enumerate(shares)
        ]
        return slots, whole_run, in_place

    def fold(
        self, fold: Reduction, addends: LocalTile | None, name: str, into: LocalTile | None = None
    ) -> LocalTile | None:
        """Sums `addends`, which are workspace and get overwritten. The sums land in `into` if they can."""
        sharing, builder = fold.sharing, self.builder
        members = sharing.group(self.rank)
        if len(members) == 1 or addends is None:
            return addends
        mine = fold.result.region(self.rank)
        direct = self._flat(into, mine) if volume(mine) else None
        if fold.everywhere or sharing.rooted[self.rank]:
            sums, send = addends, self._flat(addends, addends.region)
            if send is None:
                sums, send = self._packed(name, addends.region)
                builder.copy(addends, sums, addends.region)
            receive = (direct or send) if volume(mine) else None
            kind, root = ("all_reduce", 0) if fold.everywhere else ("reduce", _root(sharing, members))
            builder.emit(Collective(kind, members, send, receive, root), Queue.TRANSFER)
        else:
            piece, place = int(sharing.piece[self.rank]), members.index(self.rank)
            shares = [sharing.shares.region(member) for member in members]
            slots, send, in_place = self._line_up(addends, shares, piece, name)
            for slot in [] if in_place else slots:
                builder.copy(addends, slot, slot.region)
            sums, direct = slots[place], direct if volume(mine) == piece else None
            receive = direct or run_of(send, send.view.offset + place * piece, piece)
            builder.emit(Collective("reduce_scatter", members, send, receive), Queue.TRANSFER)
        return (into if direct else sums) if volume(mine) else None

    def deliver(self, delivery: Delivery, source: LocalTile | None, dest: LocalTile | None) -> None:
        """Fills this rank's wanted region of `dest`, which may be `source` itself."""
        spread = delivery.spread
        members = spread.group(self.rank) if spread else (self.rank,)
        if spread is None or dest is None or len(members) == 1:
            self._route(delivery, source, dest)
        elif spread.rooted[self.rank]:
            self._route(delivery, source, dest)
            self._broadcast(members, _root(spread, members), dest, spread.whole.region(self.rank))
        else:
            piece, place = int(spread.piece[self.rank]), members.index(self.rank)
            shares = [spread.shares.region(member) for member in members]
            slots, receive, in_place = self._line_up(dest, shares, piece, "spread")
            self._route(delivery, source, dest if in_place else slots[place])
            send = run_of(receive, receive.view.offset + place * piece, piece)
            self.builder.emit(Collective("all_gather", members, send, receive), Queue.TRANSFER)
            if source == dest and delivery.kept[self.rank] == volume(shares[place]):
                del slots[place]
            for slot in [] if in_place else slots:
                self.builder.copy(slot, dest, slot.region)

    def _broadcast(self, members: tuple[int, ...], root: int, dest: LocalTile, region: Region) -> None:
        is_root = members[root] == self.rank
        carrier, run = dest, self._flat(dest, region)
        if run is None:
            carrier, run = self._packed("spread", region)
        if is_root:
            self.builder.copy(dest, carrier, region)
        send, receive = (run, None) if is_root else (None, run)
        self.builder.emit(Collective("broadcast", members, send, receive, root), Queue.TRANSFER)
        if not is_root:
            self.builder.copy(carrier, dest, region)

    def _route(self, delivery: Delivery, source: LocalTile | None, dest: LocalTile | None) -> None:
        start, end = delivery.start.region(self.rank), delivery.end.region(self.rank)
        if source and dest:
            self.builder.copy(source, dest, intersect(start, end))
        if not delivery.routes:
            return
        sends, packed = self._messages(source, "send", self._parts(start, delivery.end))
        receives, unpacked = self._messages(dest, "receive", self._parts(end, delivery.start))
        for held in packed:
            assert source is not None
            self.builder.copy(source, held, held.region)
        self.builder.emit(Exchange(sends, receives), Queue.TRANSFER)
        for held in unpacked:
            assert dest is not None
            self.builder.copy(held, dest, held.region)

    def _parts(self, mine: Region, others: Distribution) -> list[tuple[int, Region]]:
        peers = [peer for peer in others.touching(mine) if peer != self.rank]
        return [(peer, intersect(mine, others.region(peer))) for peer in peers]

    def _messages(
        self, held: LocalTile | None, name: str, parts: list[tuple[int, Region]]
    ) -> tuple[tuple[tuple[int, Ref], ...], list[LocalTile]]:
        """A run for each peer, and those of them that go through the buffer `name`."""
        runs, staged, offset = [], [], 0
        for peer, part in parts:
            run = self._flat(held, part)
            if run is None:
                slot, run = self._packed(name, part, offset)
                staged.append(slot)
                offset += volume(part)
            runs.append((peer, run))
        return tuple(runs), staged


def _root(sharing: Sharing, members: tuple[int, ...]) -> int:
    return int(sharing.shares.sizes[list(members)].argmax())


def _stored_like(held: LocalTile, other: Ref) -> LocalTile:
    """Copies between host and device move bytes, so both sides agree on conjugation."""
    return LocalTile(held.ref._replace(conjugated=other.conjugated), held.region)


def own_piece(builder: Builder, operand: Operand, copied: bool = False) -> LocalTile | None:
    ref = operand.refs[builder.rank]
    if ref is None:
        return None
    held = LocalTile(ref, operand.distribution.region(builder.rank))
    if not copied:
        return held
    snapshot = builder.scratch(f"{operand.name}.snapshot", ref.type, held.region, operand.order, 0, ref.on_host)
    snapshot = _stored_like(snapshot, ref)
    builder.copy(held, snapshot, held.region)
    return snapshot


def fetch(
    builder: Builder, operand: Operand, own: LocalTile | None, move: Move, slot: int, into: LocalTile | None = None
) -> LocalTile | None:
    """Runs a move, and returns what holds this rank's wanted region: `into`, or else a strided view."""
    name, order = f"{operand.name}.{{}}{slot}", operand.order
    read, wanted = move.read.region(builder.rank), move.delivery.wanted.region(builder.rank)
    source = own if volume(read) else None
    if source and source.ref.on_host:
        uploaded = builder.scratch(name.format("upload"), source.ref.type, read, order)
        uploaded = _stored_like(uploaded, source.ref)
        builder.copy(source, uploaded, read, Queue.UPLOAD)
        source = uploaded
    if source and move.fold:
        sum_type = addend_type(operand.stored)
        addends = builder.scratch(name.format("addends"), sum_type, read, order)
        builder.copy(source, addends, read)
        source = Mover(builder, sum_type, order).fold(move.fold, addends, name.format("fold"))

    dest = into
    if into is None and volume(wanted):
        is_here = source and source.ref.type is operand.type and source.view(wanted)
        dest = source if is_here else builder.scratch(name.format("work"), operand.type, wanted, order)
    Mover(builder, operand.type, order).deliver(move.delivery, source, dest)
    return dest


def result_store(builder: Builder, result: Operand, region: Region, zone: int, slot: int) -> LocalTile | None:
    """Where `region` of the result is assembled: in the caller's array, or beside it on the device."""
    ref = result.refs[builder.rank]
    if ref is None or not volume(region):
        return None
    if not ref.on_host:
        return LocalTile(ref._replace(zone=zone), result.distribution.region(builder.rank))
    staged = builder.scratch(f"out.download{slot}", ref.type, region, result.order)
    return _stored_like(staged, ref)


def write_back(builder: Builder, result: Operand, store: LocalTile | None, zone: int) -> None:
    ref = result.refs[builder.rank]
    if store and ref and ref.on_host:
        dest = LocalTile(ref._replace(zone=zone), result.distribution.region(builder.rank))
        builder.copy(store, dest, store.region, Queue.DOWNLOAD)
