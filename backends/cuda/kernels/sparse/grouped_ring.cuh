// The ring of stages of grouped.cuh. Their size follows the matrix's density, so it is no constant of the kernel.

constexpr int MAX_STAGES = 12, HEADER_BYTES = 48;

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
    __syncwarp();
    if (lane_index() == 0) barrier_expect(full(), coming);
    __syncwarp();
  }

  // One lane speaks for the reads of all.
  DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) barrier_arrive(empty());
    if (lane_index() > 0 && lane_index() < CLUSTER) barrier_arrive_in(empty(), (blockIdx.x + lane_index()) % CLUSTER);
    advance();
  }
};
