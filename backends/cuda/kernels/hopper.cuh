// Hopper's asynchronous machinery: transaction barriers, clusters and the tensor copy engine (TMA).
//
// Shared memory is addressed by its 32-bit offset throughout. `wgmma.cuh` has the matrix instructions.

// What `hopper::Tensor::at` makes. It must stay in the kernel's parameter: pass it on by pointer.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The start of dynamic shared memory, rounded up to the 1024 bytes after which every swizzle repeats.
DEVICE u32 swizzle_aligned_shared() {
  extern __shared__ u8 dynamic_shared[];
  return ((u32)__cvta_generic_to_shared(dynamic_shared) + 1023) & ~1023u;
}

// Where byte `offset` of a tile lies, if its lines have LINE (32, 64 or 128) bytes and are swizzled as TMA does it.
template <int LINE> DEVICE u32 swizzled(u32 offset) { return offset ^ (offset >> 3 & (LINE - 16)); }

// The warp's number in its block, in a form that the compiler knows to be the same in all lanes.
DEVICE u32 uniform_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of a converged warp.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Barrier `id` (1 to 15) among `threads` threads. Those that only arrive count too.
DEVICE void sync_threads(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void arrive_threads(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A whole warpgroup gives up or takes registers. The kernel must define MIN_BLOCKS.
template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A barrier for all threads of the cluster that orders their memory accesses.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The address by which this block reaches the same place in the shared memory of block `rank` of its cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// A barrier has 8 bytes. A phase ends when `arrivals` threads and all expected bytes have arrived.
DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Follows `barrier_init`, and comes before the `sync_block` or `sync_cluster` that publishes the barriers.
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier of block `rank`, which must not have ended.
DEVICE void barrier_arrive_in(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

// Arrives, and makes the phase wait for `bytes` more bytes. A box counts in full even where it is out of bounds.
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity. The first phase has parity 0; waiting for 1 then returns at once.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// A position in a ring of SIZE stages. A consumer waits for `parity` of a stage's "full" barrier, and the producer
// for `parity ^ 1` of its "empty" barrier.
template <int SIZE> struct Ring {
  u32 stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == SIZE) stage = 0, parity ^= 1;
  }
  DEVICE void skip(u32 count) {
    parity ^= (stage + count) / SIZE & 1;
    stage = (stage + count) % SIZE;
  }
};

// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma. A barrier must follow.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void prefetch_map(const TensorMap *map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// The first element of a box, the contiguous axis first. Every map has four axes. `x` must be a multiple of 16 bytes.
struct Corner {
  i32 x, y, z, w;
};

// As `tma_load`, for data that is read once, which L2 should give up before anything else.
DEVICE void tma_load_streaming(u32 to, const TensorMap *map, Corner at, u32 barrier) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               " cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], policy; }"
               ::"r"(to), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier) : "memory");
}

// Copies a box to `to`, which is aligned to 128 bytes. What is out of bounds becomes zero.
DEVICE void tma_load(u32 to, const TensorMap *map, Corner at, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];"
               ::"r"(to), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier) : "memory");
}

// The same, to the same place and barrier in each block of the cluster whose bit is set in `blocks`.
DEVICE void tma_multicast(u32 to, const TensorMap *map, Corner at, u32 barrier, u16 blocks) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
               ::"r"(to), "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(blocks) : "memory");
}

// Asks L2 for a box.
DEVICE void tma_prefetch(const TensorMap *map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               ::"l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w) : "memory");
}

// Copies a box out of shared memory, leaving out what is out of bounds.
DEVICE void tma_store(const TensorMap *map, Corner at, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               ::"l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from) : "memory");
}

// The same, for an output that L2 should give up before anything else.
DEVICE void tma_store_streaming(const TensorMap *map, Corner at, u32 from) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
               " cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}], [%5], policy; }"
               ::"l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from) : "memory");
}

// Closes a group of this thread's stores.
DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest PENDING groups have read their shared memory. A block may not end before that.
template <int PENDING> DEVICE void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Stores four 8 x 8 matrices of 16-bit elements. Lane l holds elements 2 * (l % 4) and the next of row l / 4 of each,
// and gives the address of row l % 8 of matrix l / 8; or, if TRANSPOSED, of that column.
template <bool TRANSPOSED = false> DEVICE void store_matrices(u32 to, u32 a, u32 b, u32 c, u32 d) {
  if (TRANSPOSED) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  }
}
