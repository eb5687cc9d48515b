import triton
import triton.language as tl
from torch import Tensor

from halograph.kernels.gpu.launch import OPTIONS, block_shape, own_tile, tile_width
from halograph.kernels.ops.guests import Moves

_BLOCK = 256
_MOST_PROGRAMS = 64  # These fill the bus. More would wait for it in the step's kernels' places.


def seat(
    rows: Tensor, present: Tensor, slots: Tensor, guests: Tensor, first: int, turn: Tensor
) -> Moves:
    moves = Moves._make(rows.new_empty(len(rows)) for _ in Moves._fields)
    _seat[(triton.cdiv(len(rows), _BLOCK),)](
        rows, present, len(rows), slots, guests, len(guests), first, turn, moves, _BLOCK, **OPTIONS
    )
    return moves


def trade(card: Tensor, host: Tensor, moves: Moves) -> None:
    count, width, columns = len(moves.slot), card.size(1), tile_width(card.size(1))
    block, warps = block_shape(width, columns, (card, host))
    tiles = triton.cdiv(width, columns)
    grid = (min(triton.cdiv(count, block), triton.cdiv(_MOST_PROGRAMS, tiles)), tiles)
    _trade[grid](card, host, moves, count, width, block, columns, num_warps=warps, **OPTIONS)


@triton.jit(do_not_specialize=["count", "ring", "first"])
def _seat(
    rows: tl.tensor,
    present: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    guests: tl.tensor,
    ring: tl.tensor,
    first: tl.tensor,
    turn: tl.tensor,
    moves: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """It never reads `slots`, where another program may be sending one of `rows` away."""
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real, at = number < count, (number + tl.load(turn)) % ring
    row = tl.load(rows + number, mask=real, other=-1)
    comes = (row >= 0) & (tl.load(present + number, mask=real, other=0) < 0)
    going = tl.load(guests + at, mask=comes, other=-1)
    tl.debug_barrier()  # The thread that writes a place may not be the one that has read it.
    tl.store(guests + at, row, mask=comes)
    tl.store(slots + going, -1, mask=going >= 0)
    tl.store(slots + row, (first + at).to(tl.int32), mask=comes)
    tl.store(moves.slot + number, first + at, mask=real)
    tl.store(moves.coming + number, tl.where(comes, row, -1), mask=real)
    tl.store(moves.going + number, going, mask=real)


@triton.jit(do_not_specialize=["count"])
def _trade(
    card: tl.tensor,
    host: tl.tensor,
    moves: tl.tuple,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One kernel for both ways, since the bus carries both at once."""
    start, tile = tl.program_id(0).to(tl.int64) * ROWS, own_tile(0, COLUMNS)
    while start < count:
        at = start + tl.arange(0, ROWS)[:, None]
        coming = tl.load(moves.coming + at, mask=at < count, other=-1)
        going = tl.load(moves.going + at, mask=at < count, other=-1)
        of_slot = card + tl.load(moves.slot + at, mask=at < count, other=0) * WIDTH + tile
        comes, goes = (coming >= 0) & (tile < WIDTH), (going >= 0) & (tile < WIDTH)
        arriving = tl.load(host + coming * WIDTH + tile, mask=comes)
        tl.store(host + going * WIDTH + tile, tl.load(of_slot, mask=goes), mask=goes)
        tl.debug_barrier()  # As in `_seat`.
        tl.store(of_slot, arriving, mask=comes)
        start += tl.num_programs(0) * ROWS
