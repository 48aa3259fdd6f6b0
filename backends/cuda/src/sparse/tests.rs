//! What the families' tests share, and tests of the choice among them.

use polygemm_core::{DType, ops::BsrProblem};
use polygemm_gpu::Caps;

pub(super) use super::sample;
use super::{grouped, narrow, scalar, staged};

pub(super) fn hopper() -> Caps {
    let (architecture, shared_bytes) = ("sm_90a".into(), 227 << 10);
    Caps { architecture, units: 132, shared_bytes, cache_bytes: 50 << 20, memory_bytes: 80 << 30, f64: true }
}

/// The row starts and columns of a matrix that has about this share of its blocks, in no order.
pub(super) fn pattern(seed: u64, [rows, cols]: [u32; 2], share: f64) -> (Vec<u32>, Vec<u32>) {
    let (mut random, mut crow, mut col) = (fastrand::Rng::with_seed(seed), vec![0], Vec::new());
    for _ in 0..rows {
        let mut row: Vec<_> = (0..cols).filter(|_| random.f64() < share).collect();
        random.shuffle(&mut row);
        col.extend(row);
        crow.push(col.len() as u32);
    }
    (crow, col)
}

fn ampere() -> Caps {
    Caps { architecture: "sm_86".into(), units: 84, shared_bytes: 99 << 10, cache_bytes: 6 << 20, ..hopper() }
}

fn default_family(caps: &Caps, problem: &BsrProblem) -> &'static str {
    let ranks = [
        (grouped::offers(caps, problem).first().map(|offer| offer.rank), "wgmma"),
        (narrow::offers(caps, problem).first().map(|offer| offer.rank), "narrow"),
        (staged::offers(caps, problem).first().map(|offer| offer.rank), "mma"),
        (scalar::offers(caps, problem).first().map(|offer| offer.rank), "scalar"),
    ];
    ranks.into_iter().max().unwrap().1
}

#[test]
fn each_kind_of_problem_goes_to_the_family_that_is_made_for_it() {
    for (caps, dtype, block, n, family) in [
        (hopper(), DType::Bf16, 16, 4096, "wgmma"),
        (hopper(), DType::F16, 128, 197, "wgmma"),
        (hopper(), DType::I8, 32, 4096, "wgmma"),
        (hopper(), DType::F32, 64, 4096, "wgmma"),
        (hopper(), DType::Bf16, 32, 4, "narrow"),
        (hopper(), DType::I8, 32, 8, "narrow"),
        (hopper(), DType::F32, 32, 1, "scalar"),
        (hopper(), DType::F16, 2, 4, "scalar"),
        (ampere(), DType::F16, 64, 4096, "mma"),
        (ampere(), DType::F16, 64, 8, "narrow"),
    ] {
        assert_eq!(default_family(&caps, &sample(dtype, block, n, true)), family, "{dtype} {block} {n}");
    }
}

#[test]
fn every_span_of_a_row_major_tile_starts_a_line() {
    let shapes = super::shape::Shape::all(&sample(DType::I8, 64, 2048, false));
    assert!(shapes.iter().any(|shape| shape.spans() > 1));
    assert!(shapes.iter().all(|shape| (shape.columns / shape.spans()).is_multiple_of(128)));
}
