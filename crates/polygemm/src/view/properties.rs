//! The checks of views, against arithmetic that cannot overflow.

use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::{DType, MatMut, MatRef};

const BYTES: usize = 512;
/// The limit on a view's elements that the contract states.
const LIMIT: i128 = (1 << 60) - 1;

/// Mostly small, and otherwise near a power of two at which some product or sum wraps.
fn number(small: std::ops::Range<isize>) -> impl Strategy<Value = isize> {
    let edge = (select(vec![31, 32, 59, 60, 61, 62, 63, 64]), -2..3isize);
    prop_oneof![6 => small, 1 => edge.prop_map(|(power, near)| ((1i128 << power) as isize).wrapping_add(near))]
}

/// Whether there are few enough elements, and all are among the first `held`.
fn fits(held: usize, offset: usize, shape: &[usize], strides: &[isize]) -> bool {
    let size = shape.iter().fold(1i128, |size, &len| size.saturating_mul(len.max(1) as i128));
    let extents = || shape.iter().zip(strides).map(|(&len, &stride)| (len as i128 - 1) * stride as i128);
    let end = |side: fn(i128, i128) -> i128| offset as i128 + extents().map(|extent| side(extent, 0)).sum::<i128>();
    shape.len() <= 4 && size <= LIMIT && (shape.contains(&0) || (end(i128::min) >= 0 && end(i128::max) < held as i128))
}

/// Whether two elements of a view that fits are at one place.
fn repeats(shape: &[usize], strides: &[isize]) -> bool {
    let size: usize = shape.iter().product();
    let place = |mut index: usize| {
        let step = |(&len, &stride): (&usize, &isize)| {
            let along = index % len;
            index /= len;
            along as isize * stride
        };
        shape.iter().zip(strides).map(step).sum::<isize>()
    };
    size > BYTES || (0..size).map(place).collect::<std::collections::BTreeSet<_>>().len() < size
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn exactly_the_views_inside_their_data_are_accepted(
        dtype in select(vec![DType::I8, DType::F16, DType::F32, DType::F64]),
        offset in number(0..80),
        axes in prop::collection::vec((number(0..5), number(-20..21)), 0..6),
    ) {
        let (mut data, offset) = ([0u64; BYTES / 8], offset as usize);
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().map(|(len, stride)| (len as usize, stride)).unzip();
        let fits = fits(BYTES / dtype.size(), offset, &shape, &strides);
        prop_assert_eq!(MatRef::typed(dtype, &data, offset, &shape, &strides).is_ok(), fits);
        let writable = fits && !repeats(&shape, &strides);
        prop_assert_eq!(MatMut::typed(dtype, &mut data, offset, &shape, &strides).is_ok(), writable);
    }

    #[test]
    fn a_packed_view_covers_its_data_exactly(held in 0..5usize, shape in prop::collection::vec(number(0..3), 0..6)) {
        let shape: Vec<_> = shape.into_iter().map(|len| len as usize).collect();
        let size = shape.iter().fold(1usize, |size, &len| size.saturating_mul(len));
        let matches = size == held && fits(1, 0, &shape, &vec![0; shape.len()]);
        prop_assert_eq!(MatRef::new(&vec![0f32; held], &shape).is_ok(), matches);
    }
}
