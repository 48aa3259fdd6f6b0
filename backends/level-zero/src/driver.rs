//! An open device, as the shared GPU layer sees it.

use std::{ffi::CStr, sync::Arc};

use polygemm_core::{DeviceInfo, Error, Handle, MemoryKind, Registry, Result};
use polygemm_gpu::{Caps, Driver, Grid, Program};

use crate::{
    Backend, Function, Recipe,
    card::Card,
    context::{Context, Memory},
    streams::Streams,
};

/// One open Intel GPU.
pub struct LevelZero {
    pub(crate) streams: Arc<Streams>,
}

impl LevelZero {
    fn card(&self) -> &Card {
        &self.streams.context.card
    }
}

impl Driver for LevelZero {
    const NAME: &'static CStr = c"level-zero";
    const CHECK_KERNELS: bool = true;
    type Function = Function;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(Card::all()?.iter().map(Card::info).collect())
    }

    unsafe fn open(ordinal: usize, context: Handle) -> Result<Self> {
        let card = Card::all()?.into_iter().nth(ordinal);
        let card = card.ok_or_else(|| Error::Unavailable(format!("there is no Level Zero GPU {ordinal}")))?;
        if let Some(reason) = card.info().unusable {
            return Err(Error::Unavailable(reason));
        }
        // SAFETY: the contract is the caller's.
        Ok(Self { streams: Streams::new(unsafe { Context::new(card, context) }?) })
    }

    fn caps(&self) -> &Caps {
        &self.card().caps
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let Card { build, name, .. } = self.card();
        vec![("driver", format!("build {build}")), ("emulated", name.starts_with("Emulated").to_string())]
    }

    fn register(&self, registry: &mut Registry<Backend>) {
        if let Some(units) = self.card().units {
            units.register(registry);
        }
    }

    fn compiler(&self) -> Result<Option<String>> {
        Ok(None)
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>> {
        Recipe::new(program).binary().map(Vec::from)
    }

    unsafe fn load(&self, program: &Program, binary: &[u8]) -> Result<Function> {
        // SAFETY: the contract is the caller's.
        unsafe { Function::load(&self.streams, program, binary) }
    }

    #[inline]
    unsafe fn launch(&self, function: &Function, stream: Handle, grid: Grid, params: &[u8]) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { function.launch(stream, grid.blocks, params) }
    }

    fn allocate_resident(&self, bytes: usize) -> Result<*mut u8> {
        self.allocate_now(MemoryKind::Device, bytes)
    }

    unsafe fn free_resident(&self, memory: *mut u8) {
        self.streams.finish();
        // SAFETY: the memory is this context's, and all work that could use it is done.
        drop(unsafe { Memory::new(&self.streams.context, memory) });
    }
}
