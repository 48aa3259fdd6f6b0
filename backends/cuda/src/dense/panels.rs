//! Cutting a product into panels whose packed operands and partial sums fit the workspace.

use std::{array, cmp::Reverse, ffi::c_void};

use polygemm_core::{
    DType,
    ops::{Layout, Product, ProductArgs, Scale},
};
use polygemm_gpu::WORKSPACE_LIMIT;

use super::{config::Config, lines::Feed, reduce, schedule::Division};

/// A position or a size along the outer and the inner batch axis, m, n and k.
pub(super) type Extent = [u64; 5];
pub(super) const M: usize = 2;
pub(super) const K: usize = 4;

/// Panels start at multiples of this along m, n and k, which keeps their alignment and whole tiles.
const GRAIN: u64 = 256;
/// Kernels count the bytes of a line, and items, in 32 bits.
const LONGEST: u64 = 1 << 28;

fn extent(product: &Product) -> Extent {
    [product.batch[0], product.batch[1], product.m, product.n, product.k]
}

fn resized(product: &Product, [outer, inner, m, n, k]: Extent) -> Product {
    Product { batch: [outer, inner], m, n, k, ..*product }
}

/// The panels of one product.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    whole: Product,
    size: Extent,
    /// Whether the sums go through the workspace: those of split products, and of outputs without contiguous rows.
    pub(super) partial: bool,
    /// Bytes of workspace for A, for B and for the sums.
    pub(super) bytes: [u64; 3],
}

impl Panels {
    /// The largest panels that fit, if any do.
    pub(super) fn new(whole: &Product, config: &Config, feeds: [Feed; 2]) -> Option<Self> {
        let sized = |size: Extent| {
            let panel = resized(whole, size);
            let (lines, partial) =
                (Feed::lines(feeds, &panel), config.splits > 1 || size[K] < whole.k || whole.out.layout.col != 1);
            let [a, b] = [0, 1].map(|side| if feeds[side].repacked { lines[side].packed_bytes() } else { 0 });
            let sums = if partial { reduce::bytes(&panel).saturating_mul(config.splits) } else { 0 };
            Self {
                whole: *whole,
                size,
                partial,
                bytes: [a, b, sums].map(|bytes| bytes.min(1 << 60).next_multiple_of(256)),
            }
        };
        let mut panels = sized(extent(whole).map(|len| len.min(LONGEST)));
        while panels.workspace() > WORKSPACE_LIMIT || Division::new(&panels.first(), config).items > LONGEST {
            let halved = |axis: usize| {
                let mut size = panels.size;
                size[axis] = size[axis].div_ceil(2).next_multiple_of(if axis < M { 1 } else { GRAIN });
                (size[axis] < panels.size[axis]).then(|| (sized(size), Reverse(panels.size[axis])))
            };
            // Cutting the batch repeats no work, so it comes first.
            let inside = || (M..=K).filter_map(halved).min_by_key(|(panels, len)| (panels.workspace(), *len));
            panels = halved(0).or_else(|| halved(1)).or_else(inside)?.0;
        }
        // The addresses of a pointer array cannot be moved into its matrices.
        (!whole.is_indirect() || panels.size[M..] == extent(whole)[M..]).then_some(panels)
    }

    pub(super) fn workspace(&self) -> usize {
        self.bytes.iter().sum::<u64>() as usize
    }

    /// The first panel, which none exceeds.
    pub(super) fn first(&self) -> Product {
        resized(&self.whole, self.size)
    }

    /// Panels along each axis.
    pub(super) fn counts(&self) -> Extent {
        array::from_fn(|axis| extent(&self.whole)[axis].div_ceil(self.size[axis]))
    }

    /// Each panel's position among the panels. Those that differ only along k follow each other.
    pub(super) fn positions(&self) -> impl Iterator<Item = Extent> + use<> {
        let counts = self.counts();
        (0..counts.iter().product()).map(move |mut index: u64| {
            let mut position = [0; 5];
            for axis in (0..5).rev() {
                (position[axis], index) = (index % counts[axis], index / counts[axis]);
            }
            position
        })
    }

    /// One panel, and its arguments.
    pub(super) fn at(&self, position: Extent, args: &ProductArgs) -> (Product, ProductArgs) {
        let (whole, start): (_, Extent) = (&self.whole, array::from_fn(|axis| position[axis] * self.size[axis]));
        let size = array::from_fn(|axis| self.size[axis].min(extent(whole)[axis] - start[axis]));
        let [outer, inner, m, n, k] = start.map(|index| index as i64);
        // An operand that is absent has no strides, and so stays null.
        let moved = |address: *const c_void, dtype: DType, batch: [i64; 2], inside: i64| {
            address
                .wrapping_byte_offset((outer * batch[0] + inner * batch[1] + inside) as isize * dtype.size() as isize)
        };
        let matrix = |address: *const c_void, dtype, layout: Layout, row: i64, col: i64| match layout.indirect {
            0 => moved(address, dtype, layout.batch, row * layout.row + col * layout.col),
            _ => address.wrapping_byte_add(inner as usize * size_of::<u64>()),
        };
        let scales = |address, scale: Scale, index: i64| moved(address, scale.dtype, scale.batch, index * scale.stride);
        let args = ProductArgs {
            a: matrix(args.a, whole.dtype, whole.a, m, k),
            b: matrix(args.b, whole.dtype, whole.b, k, n),
            input: matrix(args.input, whole.out.dtype, whole.out.input_layout, m, n),
            out: matrix(args.out, whole.out.dtype, whole.out.layout, m, n).cast_mut(),
            left: scales(args.left, whole.out.left, m),
            right: scales(args.right, whole.out.right, n),
            ..*args
        };
        (resized(whole, size), args)
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::dense::{
        config::{Engine, Pair},
        sample,
    };

    fn panels(product: &Product, splits: u64) -> Option<Panels> {
        let config = Config {
            engine: Engine::Wgmma,
            rows: 128,
            cols: 256,
            teams: 1,
            pair: Pair::None,
            splits,
            repack: false,
            turned: false,
        };
        Panels::new(product, &config, Feed::of(product, Engine::Wgmma))
    }

    #[test]
    fn panels_fit_the_workspace_and_take_every_term_once() {
        let shapes = [(1, [9001, 8191, 16385]), (1, [300, 301, 600_001]), (900, [577, 65, 577]), (1, [3, 1 << 31, 17])];
        for ((count, shape), splits) in shapes.into_iter().flat_map(|case| [(case, 1), (case, 7)]) {
            let product = sample(DType::Bf16, count, shape);
            let panels = panels(&product, splits).unwrap();
            assert!(panels.workspace() <= WORKSPACE_LIMIT);
            let parts: Vec<_> =
                panels.positions().map(|position| panels.at(position, &ProductArgs::zeroed())).collect();
            assert!(parts.len() > 1, "{product} needs no panels");
            let terms = |product: &Product| extent(product).iter().product::<u64>();
            assert_eq!(parts.iter().map(|(panel, _)| terms(panel)).sum::<u64>(), terms(&product));

            // The last panel ends where each operand does.
            let end = |address: *const c_void, layout: Layout, [count, rows, cols]: [u64; 3]| {
                let last = [(count, layout.batch[1]), (rows, layout.row), (cols, layout.col)];
                address as i64 + 2 * last.iter().map(|&(len, stride)| (len as i64 - 1) * stride).sum::<i64>()
            };
            let ends = |(p, args): &(Product, ProductArgs)| {
                let count = p.count();
                [
                    end(args.a, p.a, [count, p.m, p.k]),
                    end(args.b, p.b, [count, p.k, p.n]),
                    end(args.out, p.out.layout, [count, p.m, p.n]),
                ]
            };
            assert_eq!(ends(parts.last().unwrap()), ends(&(product, ProductArgs::zeroed())));
        }
    }

    #[test]
    fn only_what_is_unaligned_takes_workspace() {
        assert_eq!(panels(&sample(DType::Bf16, 1, [16384; 3]), 1).unwrap().bytes, [0; 3]);
        assert_eq!(panels(&sample(DType::Bf16, 1, [2048, 768, 50257]), 1).unwrap().bytes, [2048 * 50304 * 2, 0, 0]);
    }

    #[test]
    fn the_matrices_of_a_pointer_array_are_never_cut() {
        let listed = |shape| {
            let product = sample(DType::F16, 64, shape);
            Product { a: Layout { batch: [0; 2], indirect: 1, ..product.a }, ..product }
        };
        assert_eq!(panels(&listed([4096; 3]), 1).unwrap().counts(), [1, 8, 1, 1, 1]);
        assert!(panels(&listed([16384; 3]), 1).is_none());
    }
}
