"""Reading an indexed source's pieces ahead of their turn, within its share of the memory."""

from collections import deque
from collections.abc import Callable

from shardflow.execute.resources import Resources
from shardflow.plan import split
from shardflow.plan.split import Ranges
from shardflow.sources.pieces import Piece
from shardflow.sources.planner import Planner

_AHEAD_PIECES = 64


class PieceQueue:
    """The pieces for some ranges of addresses, in order. It owns their reads."""

    def __init__(self, planner: Planner, resources: Resources, ranges: Ranges) -> None:
        self.ranges = ranges
        self._planner = planner
        self._resources = resources
        self._unplanned = ranges
        self._pieces: deque[Piece] = deque()
        self._freed: int | None = None  # the first piece's tiers that were free when reads were last started

    def _plan(self) -> None:
        piece = self._planner.next_piece(*self._unplanned[0])
        self._pieces.append(piece)
        self._unplanned = split.section(self._unplanned, len(piece.buffer))

    def prepare(self) -> None:
        """Start the first piece, unless it is more than this queue's share."""
        if not self._pieces and self._unplanned:
            self._plan()
        if self._pieces:
            self._pieces[0].start(self._resources.read_bytes - self._pieces[0].held())

    def front(self, following: Callable[[], "PieceQueue | None"]) -> Piece:
        """The piece whose turn it is, all read. Once all pieces are planned, it reads on into `following()`."""
        if self._pieces and self._pieces[0].buffer.freed == self._freed:  # nothing has made room since the last time
            return self._pieces[0]
        if self._pieces and not self._pieces[0].buffer.share_held:
            self._pieces.popleft().close()
        if not self._pieces:
            self._plan()
        self._complete_front(following)
        self._freed = self._pieces[0].buffer.freed
        return self._pieces[0]

    def _complete_front(self, following: Callable[[], "PieceQueue | None"]) -> None:
        """The first piece is read whatever it takes, and later ones as the taking of it makes room."""
        while True:
            piece = self._pieces[0]
            if not piece.misjudged:
                piece.start()
            self._read_later_pieces(following)
            piece.wait()
            if not piece.waiting:
                self._planner.learn(piece)
                return
            if smaller := self._planner.recut(piece):
                self._pieces.popleft().close()
                self._pieces.extendleft(reversed(smaller))
            else:
                piece.start()

    def _read_later_pieces(self, following: Callable[[], "PieceQueue | None"]) -> None:
        resources = self._resources
        shuffling = self._planner.shuffling
        window = max(self._pieces[0].size, shuffling.window_bytes if shuffling.permute else 0)
        one_read = self._pieces[0].size // len(self._pieces[0].runs)
        # A read is there twice for a while, and malloc keeps some of that.
        allowed = min(self._planner.read_bytes - 2 * one_read, window + resources.lead_bytes)
        owner = self if self._unplanned else following() or self
        pieces = [*self._pieces, *(owner._pieces if owner is not self else ())]
        held = sum(piece.held() for piece in pieces)
        arriving = sum(piece.arriving() for piece in pieces)
        room: float = min(allowed - held, resources.ledger.room() - arriving)
        if pieces[0].waiting:
            return
        for piece in pieces[1:]:
            if piece.waiting:
                room = piece.start(room)
                if piece.waiting:
                    return
        count = len(pieces)
        while count <= _AHEAD_PIECES and owner._unplanned and room > 0:
            owner._plan()
            count += 1
            room = owner._pieces[-1].start(room)
            if owner._pieces[-1].waiting:
                return
            if owner is self and not self._unplanned:
                owner = following() or self

    def close(self) -> None:
        while self._pieces:
            self._pieces.pop().close()
