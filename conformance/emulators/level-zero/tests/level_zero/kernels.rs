//! Every tile of the matrix-unit kernels, on problems that pass its edges and take several steps.

use polygemm::DType;

use crate::{NARROW, PLAIN, WIDE, product::Case, stream};

const TILES: [[usize; 2]; 5] = [[256, 128], [64, 128], [32, 128], [16, 128], [8, 32]];
const KERNELS: [(usize, &str); 3] = [(WIDE, "xmx-block"), (WIDE, "xmx-staged"), (NARROW, "xmx-staged")];

/// Runs a tile in the form with this number, whose bits are the two layouts, sparsity and the type.
fn check((ordinal, family): (usize, &str), [rows, cols]: [usize; 2], form: usize) {
    let (stream, bit, in_blocks) = (stream(ordinal), |bit: usize| form >> bit & 1 == 1, family == "xmx-block");
    let cols = if in_blocks && rows == 256 { 256 } else { cols };
    let name = format!("{family}{}:tile={rows}x{cols}", if bit(2) { "-bsr" } else { "" });
    // Block loads need even sides. The staged kernel gets whole runs and ragged ones, and steps of both kinds.
    for (extra, block_k) in if in_blocks { &[(34, 96)][..] } else { &[(8, 48), (3, 41)] } {
        let (height, n) = (rows + extra, cols + extra);
        let case = Case {
            dtype: if bit(3) { DType::Bf16 } else { DType::F16 },
            shape: if bit(2) { [3 * height, n, 4 * block_k] } else { [height, n, 288 + extra] },
            block: bit(2).then_some([height, *block_k]),
            k_major: [bit(0), bit(1)],
            offset: 0,
        };
        assert!(case.run(&stream, Some(&name)).unwrap().0, "{name} is wrong on device {ordinal} for {case:?}");
    }
}

/// An operand's way of loading does not depend on the other's, so two forms reach them all.
#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn each_way_of_loading() {
    for kernel in KERNELS {
        [0b0010, 0b1101].into_iter().for_each(|form| check(kernel, [16, 128], form));
    }
}

#[test]
#[ignore = "needs conformance/emulate level-zero, and several minutes"]
fn slow_each_tile_in_every_layout() {
    for kernel in KERNELS {
        // The types take turns.
        let forms = (0..8usize).map(|form| form | (form.count_ones() as usize % 2) << 3);
        forms.for_each(|form| TILES.into_iter().for_each(|tile| check(kernel, tile, form)));
    }
}

pub const THIN: Case = Case { dtype: DType::Bf16, shape: [8, 66, 320], block: None, k_major: [true, false], offset: 0 };

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn the_device_decides_the_kernel() {
    for (ordinal, kernel) in
        [(WIDE, "xmx-block:tile=8x32"), (NARROW, "xmx-staged:tile=8x32"), (PLAIN, "portable:rows=16")]
    {
        assert_eq!(THIN.run(&stream(ordinal), None).unwrap(), (true, kernel.into()));
    }
}

/// The problem is the same for an address that is a multiple of 16 bytes and one that is a multiple of 64.
#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn block_loads_give_way_to_a_less_aligned_call() {
    assert_eq!(Case { offset: 8, ..THIN }.run(&stream(WIDE), None).unwrap(), (true, "xmx-block:tile=8x32".into()));
}
