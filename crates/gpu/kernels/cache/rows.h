// Copying rows. A block takes a tile of keys or slots, one to a thread, lists the copies that they need in shared
// memory, and then makes them together in pieces of `unit` bytes: the widest that every address allows.

#define IN_FLIGHT 4

// Gives each tile of `count` items to one block.
#define FOR_EACH_TILE(first, p, count) \
  for (u64 first = (u64)block_index() * (p).tile; first < (count); first += (u64)block_count() * (p).tile)

typedef struct {
  u64 from[THREADS], to[THREADS];
  u32 count;
} Copies;

// A piece from a row at address zero is zeros.
DEVICE uint4 load_piece(u64 row, i64 offset, u32 unit) {
  uint4 piece = words_of(0, 0, 0);
  if (!row) return piece;
  if (unit == 16) {
    piece = *ARRAY(uint4, row + offset);
  } else if (unit == 8) {
    piece = words_of(*ARRAY(i64, row + offset), 0, 0);
  } else {
    piece.x = unit == 4 ? *ARRAY(u32, row + offset) : (u32)*ARRAY(u16, row + offset);
  }
  return piece;
}

DEVICE void store_piece(u64 address, u32 unit, uint4 piece) {
  if (unit == 16) {
    *ARRAY(uint4, address) = piece;
  } else if (unit == 8) {
    *ARRAY(u64, address) = (u64)piece.y << 32 | piece.x;
  } else if (unit == 4) {
    *ARRAY(u32, address) = piece.x;
  } else {
    *ARRAY(u16, address) = (u16)piece.x;
  }
}

// Bytes from one piece of a row of `data` to the next.
DEVICE i64 data_step(const CacheParams *p) { return p->unit > p->data.bytes ? (i64)p->unit : p->data.col; }

// Empties the list. The whole block calls it.
DEVICE void begin_copies(LOCAL Copies *copies) {
  if (thread_index() == 0) copies->count = 0;
  sync_block();
}

DEVICE void add_copy(LOCAL Copies *copies, u64 from, u64 to) {
  const u32 place = local_add_u32(&copies->count, 1u);
  copies->from[place] = from;
  copies->to[place] = to;
}

DEVICE void copy_pieces(LOCAL const Copies *copies, u32 row_bytes, u32 unit, i64 from_step, i64 to_step) {
  const u32 pieces = row_bytes / unit, total = copies->count * pieces;
  for (u32 first = thread_index(); first < total; first += IN_FLIGHT * THREADS) {
    uint4 held[IN_FLIGHT];
    u64 to[IN_FLIGHT];
    UNROLL
    for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
      const u32 index = first + turn * THREADS, row = index < total ? index / pieces : 0, piece = index - row * pieces;
      held[turn] = load_piece(index < total ? copies->from[row] : 0, piece * from_step, unit);
      to[turn] = copies->to[row] + piece * to_step;
    }
    UNROLL
    for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
      if (first + turn * THREADS < total) store_piece(to[turn], unit, held[turn]);
    }
  }
}

// Makes the listed copies, and adds their number to `counter` unless that is null. The whole block calls it.
DEVICE void make_copies(const CacheParams *p, LOCAL const Copies *copies, i64 from_step, i64 to_step,
                        GLOBAL u64 *counter) {
  sync_block();
  if (counter && thread_index() == 0 && copies->count) atomic_add_u64(counter, (u64)copies->count);
  // A constant unit leaves no branch between the loads.
  if (p->unit == 16) {
    copy_pieces(copies, p->row_bytes, 16, 16, 16);
  } else {
    copy_pieces(copies, p->row_bytes, p->unit, from_step, to_step);
  }
  sync_block();
}
