//! The portable steps of an embedding cache: the host side of `kernels/cache`.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{
        Sets,
        cache::{CacheArgs, CacheProblem, CacheStep, Policy},
    },
    rank,
};

use super::lookup::SETS;
use crate::{Checked, Driver, Gpu, Grid, Program, Source, Workspace, source};

/// A cache's state, [`CacheParams`] and the search of a set. It follows [`SETS`].
pub const CACHE_STATE: Source = source!("cache/state.h");
const ROWS: Source = source!("cache/rows.h");
const BATCH: Source = source!("cache/batch.h");
const READ: &[Source] = &[SETS, CACHE_STATE, ROWS, source!("cache/read.h")];
const POOL: &[Source] = &[SETS, CACHE_STATE, ROWS, source!("cache/pool.h")];
const SLOTS: &[Source] = &[SETS, CACHE_STATE, ROWS, source!("cache/slots.h")];
const CHECK: &[Source] = &[SETS, CACHE_STATE, BATCH, source!("cache/check.h")];
const PROBE: &[Source] = &[SETS, CACHE_STATE, BATCH, source!("cache/probe.h")];
const CHOOSE: &[Source] = &[SETS, CACHE_STATE, BATCH, source!("cache/choose.h")];
const PINS: &[Source] = &[SETS, CACHE_STATE, BATCH, source!("cache/pins.h")];
const REPLACE: &[Source] = &[SETS, CACHE_STATE, ROWS, BATCH, source!("cache/replace.h")];
const UPDATE: &[Source] = &[SETS, CACHE_STATE, ROWS, BATCH, source!("cache/update.h")];

const THREADS: u32 = 256;
/// The bytes that one block copies at once.
const ROUND_BYTES: u64 = THREADS as u64 * 64;
/// The blocks that a prefetch from host memory takes. They keep the bus busy, and leave the rest of the device to other
/// streams.
const HOST_BLOCKS: u64 = 16;
/// The room for a prefetch's stamp at the start of the workspace.
const STAMP_BYTES: usize = 256;
/// The most keys of an update whose blocks each read them all.
const SCANNED_KEYS: u32 = 1 << 14;
/// The setting that names such an update.
const ALONE: &str = "launches=1";

/// What a kernel's blocks divide among them.
#[derive(Clone, Copy)]
enum Work {
    Keys,
    KeyTiles,
    /// As few tiles of keys as fill the device.
    FewKeyTiles,
    Slots,
    SlotTiles,
    BagPieces,
}

/// One launch of a step.
type Pass = (&'static str, &'static [Source], Work);

const UPDATE_ALONE: &[Pass] = &[("cache_update_alone", UPDATE, Work::FewKeyTiles)];

const fn passes(step: CacheStep) -> &'static [Pass] {
    const CHECK_KEYS: Pass = ("cache_check", CHECK, Work::Keys);
    match step {
        CacheStep::MapKeys => &[("cache_map_keys", READ, Work::Keys)],
        CacheStep::Prefetch => &[
            CHECK_KEYS,
            ("cache_probe", PROBE, Work::Keys),
            ("cache_choose", CHOOSE, Work::Keys),
            ("cache_replace", REPLACE, Work::KeyTiles),
        ],
        CacheStep::Find => &[("cache_find", READ, Work::Keys)],
        CacheStep::Gather => &[("cache_gather", READ, Work::KeyTiles)],
        CacheStep::Pool => &[("cache_locate", READ, Work::Keys), ("cache_pool", POOL, Work::BagPieces)],
        CacheStep::Update => {
            &[CHECK_KEYS, ("cache_claim", UPDATE, Work::Keys), ("cache_update", UPDATE, Work::KeyTiles)]
        }
        CacheStep::Flush => &[("cache_flush", SLOTS, Work::SlotTiles)],
        CacheStep::Pin => &[CHECK_KEYS, ("cache_pin", PINS, Work::Keys)],
        CacheStep::Unpin => &[CHECK_KEYS, ("cache_unpin", PINS, Work::Keys)],
        CacheStep::Import => &[("cache_import", SLOTS, Work::SlotTiles)],
        CacheStep::Export => &[("cache_export", SLOTS, Work::Slots)],
    }
}

/// The bytes of a step's workspace, if it takes one. `cache/batch.h` names the parts.
const fn workspace(step: CacheStep, capacity: usize) -> Option<usize> {
    match step {
        CacheStep::Prefetch => Some(STAMP_BYTES + 32 * capacity),
        CacheStep::Update => Some(STAMP_BYTES + 12 * capacity),
        CacheStep::Pin | CacheStep::Unpin => Some(0),
        CacheStep::Pool => Some(8 * capacity),
        _ => None,
    }
}

fn program(&(entry, sources, _): &Pass) -> Program {
    Program { entry, sources, threads: THREADS, defines: Vec::new() }
}

pub(super) fn programs() -> Vec<Program> {
    use CacheStep::*;
    let steps = [MapKeys, Prefetch, Find, Gather, Pool, Update, Flush, Pin, Unpin, Import, Export];
    let mut programs: Vec<_> = steps.into_iter().flat_map(passes).chain(UPDATE_ALONE).map(program).collect();
    programs.sort_by_key(|program| program.entry);
    programs.dedup_by_key(|program| program.entry);
    programs
}

pub(super) fn register<D: Driver>(registry: &mut Registry<Gpu<D>>) {
    registry.add(Checked(Steps));
}

/// The parameter of every kernel of a cache.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CacheParams {
    args: CacheArgs,
    sets: Sets,
    workspace: u64,
    /// The address of the word that says whether the step has a bad key.
    refused: u64,
    /// The number of keys that the workspace is laid out for.
    capacity: u32,
    ways: u32,
    lfu: u32,
    dtype: u32,
    row_bytes: u32,
    /// Bytes of the pieces in which rows move.
    unit: u32,
    /// Keys or slots whose rows one block moves.
    tile: u32,
    /// Whether the keys are slots.
    unpinning: u32,
}

impl CacheParams {
    /// The parameters of one call that needs no workspace.
    #[inline]
    pub fn new(problem: &CacheProblem, args: &CacheArgs) -> Self {
        Self {
            args: *args,
            sets: Sets::new(problem.sets),
            workspace: 0,
            refused: 0,
            capacity: (args.keys.len as u32).next_power_of_two(),
            ways: problem.ways,
            lfu: (problem.policy == Policy::Lfu).into(),
            dtype: problem.dtype as u32,
            row_bytes: problem.row_bytes() as u32,
            unit: widest_unit(problem, args),
            tile: THREADS,
            unpinning: (problem.step == CacheStep::Unpin).into(),
        }
    }
}

/// The most bytes, up to 16, that every row of a call can be accessed by.
fn widest_unit(problem: &CacheProblem, CacheArgs { table, data, .. }: &CacheArgs) -> u32 {
    let mut multiples = 16 | problem.row_bytes() as u64 | table.address | table.row as u64;
    // Sums that are pooled into a wider type are stored one by one.
    let moves_data = matches!(problem.step, CacheStep::Gather | CacheStep::Pool | CacheStep::Update);
    if moves_data && data.bytes == table.bytes {
        multiples |= if data.col == table.col { data.address | data.row as u64 } else { data.bytes };
    }
    1 << multiples.trailing_zeros()
}

struct Steps;

struct Prepared<D: Driver> {
    passes: Vec<(Arc<D::Function>, Work)>,
    /// Whether the step does without its workspace.
    is_alone: bool,
    problem: CacheProblem,
}

impl<D: Driver> Family<Gpu<D>, CacheProblem> for Steps {
    type Config = &'static str;

    fn name(&self) -> &str {
        "portable-cache"
    }

    fn offers(&self, _: &Gpu<D>, problem: &CacheProblem) -> Vec<Offer<&'static str>> {
        let is_short = problem.step == CacheStep::Update && problem.capacity <= SCANNED_KEYS;
        let alone = is_short.then_some(Offer { rank: rank::PORTABLE + 1, config: ALONE });
        alone.into_iter().chain([Offer { rank: rank::PORTABLE, config: "" }]).collect()
    }

    fn prepare(
        &self,
        gpu: &Gpu<D>,
        &Request { problem, .. }: &Request<'_, CacheProblem>,
        config: &str,
    ) -> Result<Box<dyn Kernel<Gpu<D>, CacheProblem>>> {
        let is_alone = config == ALONE;
        let passes = if is_alone { UPDATE_ALONE } else { passes(problem.step) };
        let passes = passes.iter().map(|pass| Ok((gpu.function(&program(pass))?, pass.2))).collect::<Result<_>>()?;
        Ok(Box::new(Prepared::<D> { passes, is_alone, problem: *problem }))
    }
}

impl<D: Driver> Prepared<D> {
    fn workspace_for(&self, capacity: u32) -> Option<usize> {
        workspace(self.problem.step, capacity as usize).filter(|_| !self.is_alone)
    }

    /// # Safety
    ///
    /// As for [`Kernel::launch`], with the step's workspace ready.
    unsafe fn run_passes(&self, gpu: &Gpu<D>, stream: Handle, mut params: CacheParams) -> Result<()> {
        let (keys, slots, row_bytes) = (params.args.keys.len, self.problem.slots() as u64, u64::from(params.row_bytes));
        // Tiles shrink until they fill the device, but stay large enough to keep a block's loads in flight.
        let tile = |items: u64, each: u32| {
            let share = items.div_ceil((each * gpu.caps().units).into());
            share.max(ROUND_BYTES / row_bytes).clamp(1, THREADS.into()) as u32
        };
        for (function, work) in &self.passes {
            let items;
            (items, params.tile) = match work {
                Work::Keys => (keys.max(params.args.offsets.len), THREADS),
                Work::KeyTiles => (keys, tile(keys, 8)),
                Work::FewKeyTiles => (keys, tile(keys, 1)),
                Work::Slots => (slots, THREADS),
                Work::SlotTiles => (slots, tile(slots, 8)),
                Work::BagPieces => (params.args.data.len * (row_bytes / u64::from(params.unit)), THREADS),
            };
            let mut blocks = items.div_ceil(params.tile.into());
            let is_background = matches!((self.problem.step, work), (CacheStep::Prefetch, Work::KeyTiles));
            if is_background && blocks > HOST_BLOCKS && gpu.driver().is_host_address(params.args.table.address) {
                blocks = HOST_BLOCKS;
            }
            let grid = Grid { early_start: true, ..Grid::over(blocks) };
            // SAFETY: the stream is live, and the parameters describe the caller's operands.
            unsafe { gpu.launch(function, stream, grid, &params) }?;
        }
        Ok(())
    }
}

impl<D: Driver> Kernel<Gpu<D>, CacheProblem> for Prepared<D> {
    fn workspace(&self) -> usize {
        self.workspace_for(self.problem.capacity).unwrap_or(0)
    }

    unsafe fn launch(&self, gpu: &Gpu<D>, stream: Handle, args: &CacheArgs) -> Result<()> {
        let params = CacheParams::new(&self.problem, args);
        let Some(bytes) = self.workspace_for(params.capacity) else {
            // SAFETY: the contract is the caller's.
            return unsafe { self.run_passes(gpu, stream, params) };
        };
        // SAFETY: the contract is the caller's, and the one counter that is used is cleared again.
        unsafe {
            gpu.with_workspace(stream, bytes, |Workspace { data, counters }| {
                let params = CacheParams { workspace: data, refused: counters, ..params };
                if bytes > 0 {
                    return self.run_passes(gpu, stream, params);
                }
                // A step with no arrays to clear has no later pass that could clear the counter either.
                self.run_passes(gpu, stream, CacheParams { capacity: 0, ..params })?;
                gpu.driver().fill(stream, counters as *mut u8, 0, size_of::<u32>())
            })
        }
    }
}
