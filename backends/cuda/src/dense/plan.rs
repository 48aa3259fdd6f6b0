//! All the launches of one product: for each panel, repack, multiply and reduce, the first and last only where needed.

use std::{fmt, ptr, sync::Arc};

use bytemuck::Zeroable;
use polygemm_core::{
    Handle, Kernel, Result, Runtime,
    ops::{GemmProblem, Product, ProductArgs},
};
use polygemm_gpu::{Caps, Program};

use super::{
    config::Config,
    lines::Feed,
    multiply::Multiply,
    panels::{K, Panels},
    reduce,
    repack::{self, Transfer},
};
use crate::{Backend, Function};

/// How a configuration computes a product.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(super) panels: Panels,
    pub(super) multiply: Multiply,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.multiply.config.fmt(f)
    }
}

impl Plan {
    pub(super) fn new(caps: &Caps, product: &Product, config: Config, feeds: [Feed; 2]) -> Option<Self> {
        let feeds = if config.repack { feeds.map(Feed::eased) } else { feeds };
        let panels = Panels::new(product, &config, feeds)?;
        let out = if panels.partial { reduce::output(&panels.first(), panels.counts()[K] > 1) } else { product.out };
        Some(Self {
            panels,
            multiply: Multiply::new(caps, &Product { out, ..*product }, config, feeds, panels.partial),
        })
    }

    /// Bytes of workspace.
    pub(crate) fn workspace(&self) -> usize {
        self.panels.workspace()
    }

    /// The programs that repack, multiply and reduce.
    pub(super) fn programs(&self) -> [Option<Program>; 3] {
        let (product, repacks) = (self.panels.first(), self.multiply.feeds.iter().any(|feed| feed.repacked));
        [
            repacks.then(|| repack::program(product.dtype)),
            Some(self.multiply.program()),
            self.panels.partial.then(|| reduce::program(&product)),
        ]
    }

    pub(crate) fn prepare(self, gpu: &Backend) -> Result<Prepared> {
        let [repack, multiply, reduce] = self.programs().map(|program| program.map(|it| gpu.function(&it)).transpose());
        Ok(Prepared {
            plan: self,
            repack: repack?,
            multiply: multiply?.expect("every plan multiplies"),
            reduce: reduce?,
        })
    }
}

pub(crate) struct Prepared {
    plan: Plan,
    repack: Option<Arc<Function>>,
    multiply: Arc<Function>,
    reduce: Option<Arc<Function>>,
}

impl Prepared {
    /// # Safety
    ///
    /// As for [`Kernel::launch`], and `workspace` has the size that the panels need.
    pub(crate) unsafe fn launch_in(
        &self,
        gpu: &Backend,
        stream: Handle,
        args: &ProductArgs,
        workspace: u64,
    ) -> Result<()> {
        let Plan { panels, multiply } = &self.plan;
        let (feeds, [a_bytes, b_bytes, sums_bytes]) = (multiply.feeds, panels.bytes);
        let (packed, sums, parts_of_k) =
            ([workspace, workspace + a_bytes], workspace + a_bytes + b_bytes, panels.counts()[K]);
        let args = &if multiply.config.turned { args.transposed() } else { *args };
        // What each packed operand is a copy of.
        let mut held = [None; 2];
        for position in panels.positions() {
            let (panel, panel_args) = panels.at(position, args);
            let (mut product, mut args) = (panel, panel_args);

            if let Some(function) = &self.repack {
                let (mut lines, mut transfers) = (Feed::lines(feeds, &panel), [Transfer::zeroed(); 2]);
                for (side, address) in [&mut args.a, &mut args.b].into_iter().enumerate() {
                    if feeds[side].repacked {
                        let source = Some((*address, lines[side].count, lines[side].len, lines[side].batch));
                        if held[side] != source {
                            transfers[side] = Transfer::new(&lines[side], *address as u64, packed[side]);
                        }
                        (held[side], lines[side], *address) = (source, lines[side].packed(), packed[side] as _);
                    }
                }
                (product.a, product.b) = Feed::layouts(feeds, &lines);
                if let Some((grid, params)) = repack::launch(transfers) {
                    // SAFETY: the copies go from the caller's operands to the room that the panels set aside.
                    unsafe { gpu.launch(function, stream, grid, &params) }?;
                }
            }

            if panels.partial {
                product.out = reduce::output(&panel, parts_of_k > 1);
                let (input, left, right) = (sums as _, ptr::null(), ptr::null());
                args = ProductArgs { out: sums as _, input, left, right, alpha: 1.0, beta: 1.0, ..args };
                if parts_of_k > 1 && position[K] == 0 {
                    // SAFETY: the range is the sums' own.
                    unsafe { gpu.driver().fill(stream, sums as _, 0, sums_bytes as usize) }?;
                }
            }
            // SAFETY: the operands are as the feeds leave them, and the output is the one that the kernel was made for.
            unsafe { multiply.launch(gpu, &self.multiply, stream, &product, &args) }?;

            if let Some(function) = self.reduce.as_ref().filter(|_| position[K] + 1 == parts_of_k) {
                let (grid, params) = reduce::launch(gpu.caps(), &panel, &panel_args, sums, multiply.config.splits);
                // SAFETY: the sums of all of k are there, and the output is the caller's.
                unsafe { gpu.launch(function, stream, grid, &params) }?;
            }
        }
        Ok(())
    }
}

impl Kernel<Backend, GemmProblem> for Prepared {
    fn workspace(&self) -> usize {
        self.plan.workspace()
    }

    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        // SAFETY: the contract is the caller's, and the launches use only the workspace's data.
        unsafe {
            match self.workspace() {
                0 => self.launch_in(gpu, stream, args, 0),
                bytes => {
                    gpu.with_workspace(stream, bytes, |workspace| self.launch_in(gpu, stream, args, workspace.data))
                }
            }
        }
    }
}
