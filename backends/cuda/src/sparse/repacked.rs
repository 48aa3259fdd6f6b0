//! The wgmma kernel on an aligned copy of a B that TMA cannot load, a panel of columns at a time.

use std::{ffi::c_void, sync::Arc};

use bytemuck::Zeroable;
use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Request, Result,
    ops::{BsrProblem, Product, ProductArgs},
};
use polygemm_gpu::{Caps, WORKSPACE_LIMIT};

use super::{MEMORY_RATE, START_CYCLES, grouped, is_k_major, operand_bytes, ranked, shape::Shape};
use crate::{
    Backend, Function,
    dense::{
        lines::Lines,
        repack::{self, Transfer},
    },
};

/// A copy may take a tenth of the operands' bytes, or this many: smaller panels would be mostly launches.
const SMALL_COPY: f64 = (16 << 20) as f64;
/// Panels start at multiples of this, which keeps their alignment and whole tiles.
const GRAIN: u64 = 256;

pub(super) struct Repacked;

/// The first `n` columns of B, as lines along the axis on which its elements are nearer.
fn lines(problem: &BsrProblem, n: u64) -> Lines {
    let Product { dtype, k, batch, b, .. } = problem.product;
    if is_k_major(problem) {
        Lines::new(b.transposed(), dtype, [n, k], batch)
    } else {
        Lines::new(b, dtype, [k, n], batch)
    }
}

/// The product of a copy of `n` columns.
fn packed(problem: &BsrProblem, n: u64) -> BsrProblem {
    let layout = lines(problem, n).packed().layout;
    let b = if is_k_major(problem) { layout.transposed() } else { layout };
    BsrProblem { product: Product { n, b, ..problem.product }, ..*problem }
}

/// The columns of the fewest panels that are small enough, if there are such.
fn width(problem: &BsrProblem) -> Option<u64> {
    let allowed = (operand_bytes(problem) / 10.0).clamp(SMALL_COPY, WORKSPACE_LIMIT as f64) as u64;
    if lines(problem, problem.n).packed_bytes() <= allowed {
        return Some(problem.n);
    }
    let most = allowed / lines(problem, GRAIN).packed_bytes() * GRAIN;
    (most > 0).then(|| problem.n.div_ceil(problem.n.div_ceil(most)).next_multiple_of(GRAIN))
}

pub(super) fn offers(caps: &Caps, problem: &BsrProblem) -> Vec<Offer<Shape>> {
    let Some(width) = width(problem).filter(|_| !lines(problem, problem.n).suits_tma()) else { return Vec::new() };
    let copying = 2.0 * lines(problem, width).packed_bytes() as f64 / MEMORY_RATE / f64::from(caps.units);
    let whole = |(shape, cycles)| (shape, (START_CYCLES + copying + cycles) * problem.n.div_ceil(width) as f64);
    ranked(grouped::timed(caps, &packed(problem, width)).into_iter().map(whole).collect(), 3)
}

struct Prepared {
    repack: Arc<Function>,
    /// The kernel for a whole panel, and for a last one that is narrower.
    whole: grouped::Prepared,
    rest: Option<grouped::Prepared>,
    problem: BsrProblem,
    width: u64,
}

impl Family<Backend, BsrProblem> for Repacked {
    type Config = Shape;

    fn name(&self) -> &str {
        "bsr-repacked"
    }

    fn offers(&self, gpu: &Backend, problem: &BsrProblem) -> Vec<Offer<Shape>> {
        offers(gpu.caps(), problem)
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, BsrProblem>,
        shape: Shape,
    ) -> Result<Box<dyn Kernel<Backend, BsrProblem>>> {
        let (problem, width) = (*request.problem, width(request.problem).expect("it was offered"));
        let kernel = |n| grouped::Prepared::new(gpu, &Request { problem: &packed(&problem, n), ..*request }, shape);
        let rest = Some(problem.n % width).filter(|&rest| rest > 0).map(kernel).transpose()?;
        let repack = gpu.function(&repack::program(problem.dtype))?;
        Ok(Box::new(Prepared { repack, whole: kernel(width)?, rest, problem, width }))
    }
}

impl Prepared {
    /// The arguments of the columns from `left` on. An operand that is absent has no strides, and so stays null.
    fn panel_at(&self, left: u64, args: &ProductArgs) -> ProductArgs {
        let Product { dtype, b, out, .. } = self.problem.product;
        let moved = |address: *const c_void, dtype: DType, stride: i64| {
            address.wrapping_byte_offset((left as i64 * stride) as isize * dtype.size() as isize)
        };
        ProductArgs {
            b: moved(args.b, dtype, b.col),
            input: moved(args.input, out.dtype, out.input_layout.col),
            right: moved(args.right, out.right.dtype, out.right.stride),
            out: moved(args.out, out.dtype, out.layout.col).cast_mut(),
            ..*args
        }
    }
}

impl Kernel<Backend, BsrProblem> for Prepared {
    fn workspace(&self) -> usize {
        lines(&self.problem, self.width).packed_bytes() as usize
    }

    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        let n = self.problem.n;
        // SAFETY: the stream is live, each copy fits the workspace, and each kernel was made for its copy.
        unsafe {
            gpu.with_workspace(stream, self.workspace(), |workspace| {
                (0..n).step_by(self.width as usize).try_for_each(|left| {
                    let (args, columns) = (self.panel_at(left, args), self.width.min(n - left));
                    let transfer = Transfer::new(&lines(&self.problem, columns), args.b as u64, workspace.data);
                    let (grid, params) = repack::launch([transfer, Transfer::zeroed()]).expect("B is not empty");
                    gpu.launch(&self.repack, stream, grid, &params)?;
                    let kernel = self.rest.as_ref().filter(|_| columns < self.width).unwrap_or(&self.whole);
                    kernel.launch_with(gpu, stream, &ProductArgs { b: workspace.data as _, ..args }, workspace.counters)
                })
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::tests::*, *};

    #[test]
    fn only_an_unaligned_b_is_copied_and_a_large_one_in_panels() {
        assert!(offers(&hopper(), &sample(DType::F16, 32, 200, false)).is_empty());
        assert_eq!(width(&sample(DType::F16, 32, 197, false)), Some(197));
        let wide = sample(DType::F16, 32, 50257, false);
        let width = width(&wide).unwrap();
        let share = lines(&wide, width).packed_bytes() as f64 / operand_bytes(&wide);
        assert!(width.is_multiple_of(GRAIN) && (0.05..=0.1).contains(&share), "{width} columns take {share}");
    }
}
