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

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn each_binary_in_one_form() {
    for kernel in KERNELS {
        // Between them these have all four layouts, both types, and both sparse layouts of B.
        TILES
            .into_iter()
            .zip([0b1001, 0b0010, 0b1111, 0b0101, 0b1000])
            .for_each(|(tile, form)| check(kernel, tile, form));
    }
}

#[test]
#[ignore = "needs conformance/emulate level-zero, and several minutes"]
fn slow_each_binary_in_every_form() {
    for kernel in KERNELS {
        TILES.into_iter().for_each(|tile| (0..16).for_each(|form| check(kernel, tile, form)));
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
