// How work reaches the warps of grouped.cuh: a ring of stages, whose size follows the matrix's density, and a queue of items.

constexpr int MAX_STAGES = 12, HEADER_BYTES = 48;

// Only lane 0 reads what is later overwritten, so that its arrival at a barrier covers every read.
DEVICE void read_in_first_lane(u32 (&words)[4], u32 address) {
  asm volatile("{ .reg .pred first; setp.eq.u32 first, %5, 0; @first ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address), "r"(lane_index()) : "memory");
}

// A thread's place in the ring, after which come the barriers and then a header for each stage.
struct Cursor {
  u32 first, count, bytes;
  u32 stage = 0, parity = 0;

  DEVICE u32 start() const { return first + stage * bytes; }
  DEVICE u32 end() const { return start() + bytes; }
  DEVICE u32 full() const { return first + count * bytes + 8 * stage; }
  DEVICE u32 empty() const { return full() + 8 * MAX_STAGES; }
  DEVICE u32 split() const { return full() + 16 * MAX_STAGES; }
  DEVICE u32 header() const { return first + count * bytes + 24 * MAX_STAGES + HEADER_BYTES * stage; }
  DEVICE u32 limit() const { return first + count * bytes + (24 + HEADER_BYTES) * MAX_STAGES; }

  DEVICE void advance() {
    if (++stage == count) stage = 0, parity ^= 1;
  }

  // Each loading warp fills a stage, and each multiplying warp of the cluster empties it.
  DEVICE void init() {
    UNROLL for (int i = 0; i < MAX_STAGES; i++) {
      barrier_init(full() + 8 * i, 4);
      barrier_init(empty() + 8 * i, 4 * WARPGROUPS * CLUSTER);
      if (THREE_TERMS) barrier_init(split() + 8 * i, 4);
    }
    fence_barrier_init();
  }

  DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
  DEVICE void wait_until_full() const { barrier_wait(full(), parity); }

  // The lane that arrives at the barrier writes, so that its arrival alone publishes the word.
  DEVICE void write_header(u32 place, u32 word) const {
    if (lane_index() == 0) asm volatile("st.shared.u32 [%0], %1;" ::"r"(header() + 4 * place), "r"(word) : "memory");
  }

  // Says how many bytes this warp's copies will bring, once it has written its part of the header.
  DEVICE void expect(u32 coming) const {
    if (lane_index() == 0) barrier_expect(full(), coming);
    __syncwarp();
  }

  DEVICE void read_header(u32 (&words)[4], u32 offset = 0) const { read_in_first_lane(words, header() + offset); }

  // Follows instructions of the whole warp that have used what it read.
  DEVICE void release() {
    if (CLUSTER > 1 && lane_index() < CLUSTER) barrier_arrive_in(empty(), (blockIdx.x + lane_index()) % CLUSTER);
    if (CLUSTER == 1 && lane_index() == 0) barrier_arrive(empty());
    advance();
  }
};

// One group over one panel of columns. Record `first` has the group's rows, and `steps` records follow it. Each has
// a header for `multiply`, TILES first terms of tiles, and the numbers of the units. Only the last item has no step.
struct alignas(16) Item {
  u32 first, steps, panel, padding;
};

// Lane 0's item, in a form that the compiler knows to be the same in all lanes.
DEVICE Item gather_item(Item own) { return {__shfl_sync(~0u, own.first, 0), __shfl_sync(~0u, own.steps, 0), __shfl_sync(~0u, own.panel, 0)}; }

// The items that a cluster takes after its first, each when it is about to need one. Items that share a panel of B thus
// run together, however much the multiprocessors differ in speed. No warp gets further ahead of another than there
// are stages, so a slot is free by the time that it comes round again.
struct Queue {
  static constexpr u32 SLOTS = 16;
  u32 first, turn = 0;

  DEVICE u32 slot() const { return first + 16 * (turn % SLOTS); }
  DEVICE u32 barrier() const { return first + 16 * SLOTS + 8 * (turn % SLOTS); }

  DEVICE void init() const {
    UNROLL for (int i = 0; i < SLOTS; i++) barrier_init(barrier() + 8 * i, 1);
    fence_barrier_init();
  }

  // One thread of each block calls this. There is a ticket for each of the `count` items, after which `counter` is zero.
  DEVICE void request(u64 items, u32 count, u64 counter) const {
    barrier_expect(barrier(), 16);
    if (blockIdx.x % CLUSTER != 0) return;
    const u64 from = items + 16ull * min(gridDim.x / CLUSTER + atomicInc((u32 *)counter, count - 1), count);
    if (CLUSTER > 1) {
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], 16, [%2], %3;"
                   ::"r"(slot()), "l"(from), "r"(barrier()), "h"((u16)((1 << CLUSTER) - 1)) : "memory");
    } else {
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
                   ::"r"(slot()), "l"(from), "r"(barrier()) : "memory");
    }
  }

  DEVICE Item next() {
    barrier_wait(barrier(), turn / SLOTS & 1);
    u32 words[4];
    read_in_first_lane(words, slot());
    turn++;
    return gather_item({words[0], words[1], words[2]});
  }
};
