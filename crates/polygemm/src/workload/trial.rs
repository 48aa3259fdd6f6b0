//! A case with operands, on which kernels and peers are checked and timed.

use std::{ffi::c_void, ptr};

use polygemm_core::{DType, Error, Result, ops::Input};

use super::{
    Case, Effort, Problem, Timing,
    case::{A, B, OUT, Pointers},
    keys,
    operand::{self, Placement, Tile},
    oracle::{self, Sample},
    timing,
};
use crate::{Buffer, Call, Plan, Stream};

/// The copies of the operands together are this many times a GPU's last-level cache.
const CACHES: usize = 4;
const MAX_COPIES: usize = 64;
/// A lookup's tags stay in the cache between batches as far as they fit, so a few batches of keys are enough.
const MAX_BATCHES: usize = 8;

/// The operands of one call, for a peer: each is the address of the first element, or of the pointer array.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Addresses {
    /// A, or the keys. A sparse matrix is packed, row-major and dense, with zeros for its absent blocks.
    pub a: *const c_void,
    /// B, or the tags.
    pub b: *const c_void,
    /// The output.
    pub out: *mut c_void,
    /// The factor of the output's old value.
    pub beta: f64,
}

/// Another library's way to queue a problem on a stream.
pub type Peer<'a> = dyn Fn(&Stream, &Addresses) -> Result<()> + 'a;

/// What is checked or timed.
#[derive(Clone, Copy)]
pub enum Contender<'a> {
    /// [`Call::run`].
    OneShot,
    /// [`Call::run_plan`].
    Plan(&'a Plan),
    /// Another library.
    Peer(&'a Peer<'a>),
}

/// The copies of one operand.
struct Copies {
    placement: Placement,
    memory: Buffer<u8>,
    /// The pointer arrays, one after another.
    arrays: Option<Buffer<u64>>,
}

impl Copies {
    /// # Safety
    ///
    /// The caller fills the memory before anything reads it.
    unsafe fn new(stream: &Stream, placement: Placement, copies: usize) -> Result<Self> {
        // SAFETY: the contract is the caller's.
        let memory = unsafe { stream.uninitialized::<u8>(copies * placement.bytes()) }?;
        let arrays = placement.indirect.map(|_| {
            let starts = (0..copies).map(|copy| memory.as_ptr().wrapping_add(copy * placement.bytes()));
            let entries =
                starts.flat_map(|start| (0..placement.shape[1]).map(move |entry| placement.address(start, entry)));
            stream.upload(&entries.map(|address| address.expose_provenance() as u64).collect::<Vec<_>>())
        });
        Ok(Self { placement, arrays: arrays.transpose()?, memory })
    }

    fn pointer(&self, copy: usize) -> *mut u8 {
        let Self { placement, memory, arrays } = self;
        match arrays {
            Some(arrays) => arrays.as_ptr().wrapping_add(copy * placement.shape[1]).cast(),
            None => placement.address(memory.as_ptr().wrapping_add(copy * placement.bytes() % memory.len()), 0),
        }
    }
}

/// What is left of `room` after taking some bytes.
fn take(room: usize, bytes: usize) -> Result<usize> {
    let refusal = || Error::OutOfMemory(format!("the operands take {bytes} bytes, and there is room for {room}"));
    room.checked_sub(bytes).ok_or_else(refusal)
}

/// A [`Case`] with random operands. On a GPU there are enough copies of them to keep its cache cold.
pub struct Trial {
    case: Case,
    operands: [Option<Copies>; 6],
    tiles: [Option<Tile>; 6],
    /// Each copy's operands.
    pointers: Vec<Pointers>,
    /// A sparse matrix as peers take it, once one has asked.
    dense: Option<Buffer<u8>>,
    /// The bytes of the device's memory that it may take.
    room: usize,
    samples: Vec<Sample>,
}

impl Trial {
    /// Makes the operands, unless they would take more than four fifths of the device's memory.
    pub fn new(case: &Case) -> Result<Self> {
        Self::within(case, 0.8)
    }

    /// Makes the operands, unless they would take more than a share of the device's memory.
    pub(crate) fn within(case: &Case, share: f64) -> Result<Self> {
        let (stream, device) = (&case.stream, case.stream.device());
        let fact = |key| device.facts().get(key).and_then(|value| value.parse::<usize>().ok());
        let is_lookup = matches!(case.problem, Problem::Lookup(_));
        let rotates = |operand: usize| !is_lookup || operand == A;
        let bytes = |operand: usize| case.placements[operand].map_or(0, |placement| placement.bytes());
        let rotating: usize = (0..6).filter(|&operand| rotates(operand)).map(bytes).sum();
        let is_emulated = device.is_emulated();
        let cache = fact("cache_bytes").filter(|_| !is_emulated && (is_lookup || !device.has_host_memory()));
        let copies =
            (CACHES * cache.unwrap_or(0)).div_ceil(rotating).clamp(1, if is_lookup { MAX_BATCHES } else { MAX_COPIES });
        let copies_of = |operand: usize| if rotates(operand) { copies } else { 1 };
        let needed: usize = (0..6).map(|operand| copies_of(operand) * bytes(operand)).sum();
        // A host may grant more memory than it has, and end the process later. Its keys and tags are made in a copy.
        let allowed = fact("memory_bytes").map_or(usize::MAX, |memory| (share * memory as f64) as usize);
        let room = take(allowed, if is_lookup && device.has_host_memory() { 2 * needed } else { needed })?;

        let (mut operands, mut tiles) = ([const { None }; 6], [const { None }; 6]);
        for (operand, placement) in case.placements.iter().enumerate() {
            let Some(placement) = *placement else { continue };
            // SAFETY: a tile fills it here, or else `keys::fill` does below, or it is a lookup's output.
            let made = operands[operand].insert(unsafe { Copies::new(stream, placement, copies_of(operand)) }?);
            if !is_lookup {
                let tile = Tile::new(placement.dtype, copies * placement.len, operand as u64);
                tiles[operand].insert(tile).fill(stream, &mut made.memory)?;
            }
        }
        let mut samples = match (&case.problem, &mut operands) {
            (Problem::Lookup(lookup), [Some(keys), Some(tags), ..]) => {
                keys::fill(case, lookup, &mut keys.memory, &mut tags.memory)?
            }
            (Problem::Dense(product) | Problem::Sparse(product, _), _) => oracle::samples(case, product, &tiles)?,
            (Problem::Lookup(_), _) => unreachable!("a lookup has keys and tags"),
        };
        samples.sort_unstable_by_key(|sample| case.placement(OUT).offset(sample.index));
        let pointers =
            |copy| operands.each_ref().map(|made| made.as_ref().map_or(ptr::null_mut(), |made| made.pointer(copy)));
        Ok(Self {
            case: case.clone(),
            pointers: (0..copies).map(pointers).collect(),
            operands,
            tiles,
            dense: None,
            room,
            samples,
        })
    }

    /// Runs a contender once, and compares a sample of its output with exact values. Says what is wrong, if anything.
    pub fn check(&mut self, contender: Contender<'_>) -> Result<Option<String>> {
        self.prepare(&[contender])?;
        let (stream, accumulates) = (self.case.stream.clone(), self.accumulates());
        let out = self.operands[OUT].as_mut().expect("every problem has an output");
        match self.tiles[OUT].as_ref().filter(|_| accumulates) {
            Some(tile) => tile.fill(&stream, &mut out.memory)?,
            // NaN, or an integer that is no likely result.
            None => stream.fill(&mut out.memory, if out.placement.dtype == DType::I32 { 0x80 } else { 0xff })?,
        }
        self.run(contender, &stream, 0)?;
        let out = self.operands[OUT].as_ref().expect("every problem has an output");
        oracle::compare(&stream, (&out.placement, &out.memory), &self.samples, matches!(contender, Contender::Peer(_)))
    }

    /// Times contenders in turn, on the device's clock. Each has been through [`check`](Self::check), and so is warm.
    pub fn time(&mut self, contenders: &[Contender<'_>], effort: &Effort) -> Result<Vec<Timing>> {
        self.prepare(contenders)?;
        let run = |contender: usize, stream: &Stream, call: usize| self.run(contenders[contender], stream, call);
        timing::in_turn(&self.case.stream, contenders.len(), self.pointers.len(), effort, &run)
    }

    /// The microseconds of a single call, launch latency included: enough to tell a hopeless contender.
    pub fn glance(&mut self, contender: Contender<'_>) -> Result<f64> {
        self.prepare(&[contender])?;
        let start = self.case.stream.record()?;
        self.run(contender, &self.case.stream, 0)?;
        Ok(self.case.stream.record()?.since(&start)?.as_secs_f64() * 1e6)
    }

    /// The microseconds that the host spends on each of a few calls, outside any graph.
    pub fn time_host(&mut self, contender: Contender<'_>, calls: usize) -> Result<Timing> {
        self.prepare(&[contender])?;
        self.case.stream.synchronize()?;
        let timing = timing::on_host(calls, |call| self.run(contender, &self.case.stream, call))?;
        self.case.stream.synchronize().map(|()| timing)
    }

    fn accumulates(&self) -> bool {
        matches!(&self.case.problem, Problem::Dense(product) | Problem::Sparse(product, _) if product.out.input == Input::Out)
    }

    /// Makes the dense form of a sparse matrix, if a peer needs it.
    fn prepare(&mut self, contenders: &[Contender<'_>]) -> Result<()> {
        let wanted = self.dense.is_none() && contenders.iter().any(|contender| matches!(contender, Contender::Peer(_)));
        let Some((pattern, tile)) = self.case.pattern.as_ref().zip(self.tiles[A].as_ref()).filter(|_| wanted) else {
            return Ok(());
        };
        let (values, stream) = (self.case.placement(A), &self.case.stream);
        let ([m, k], [rows, cols], size) = (pattern.shape(), pattern.block(), values.dtype.size());
        take(self.room, [m, k, size].into_iter().fold(self.pointers.len(), usize::saturating_mul))?;
        // Whole lines of a block can be copied where they are contiguous.
        let run = if values.offset([0, 0, 0, 1]) == values.offset([0; 4]) + 1 { cols } else { 1 };
        let (mut dense, mut strip) =
            (stream.zeros::<u8>(self.pointers.len() * m * k * size)?, vec![0; rows * k * size]);
        for (block_row, ends) in pattern.crow().windows(2).enumerate() {
            strip.fill(0);
            for block in ends[0] as usize..ends[1] as usize {
                let start = pattern.col()[block] as usize * cols;
                for row in 0..rows {
                    for col in (0..cols).step_by(run) {
                        let target = &mut strip[(row * k + start + col) * size..][..run * size];
                        tile.copy_to(values.offset([0, block, row, col]), target);
                    }
                }
            }
            stream.write(&mut dense, block_row * strip.len(), &strip)?;
        }
        operand::repeat(stream, &mut dense, m * k * size)?;
        self.dense = Some(dense);
        Ok(())
    }

    /// Queues a call on the trial's stream, or on one that is captured for replays on it.
    fn run(&self, contender: Contender<'_>, stream: &Stream, call: usize) -> Result<()> {
        let copy = call % self.pointers.len();
        let pointers = &self.pointers[copy];
        // SAFETY: the operands fit the placements. They are this trial's alone, and are freed in its stream's order.
        unsafe {
            match contender {
                Contender::OneShot => self.case.with_call(pointers, |mut call| call.run(stream)),
                Contender::Plan(plan) => self.case.with_call(pointers, |mut call| call.run_plan(plan, stream)),
                Contender::Peer(peer) => {
                    let dense = |dense: &Buffer<u8>| dense.as_ptr().add(dense.len() / self.pointers.len() * copy);
                    let (a, beta) = (self.dense.as_ref().map_or(pointers[A], dense), self.case.beta());
                    let beta = if self.accumulates() { beta } else { 0.0 };
                    peer(stream, &Addresses { a: a.cast(), b: pointers[B].cast(), out: pointers[OUT].cast(), beta })
                }
            }
        }
    }
}
