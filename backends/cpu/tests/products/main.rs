//! Every CPU candidate, on seeded problems whose sizes cross the edges of its tiles, passes and tasks.
//!
//! The values are small integers, so every order of summation gives the same sum.

#![cfg(unix)]

mod operand;

use fastrand::Rng;
use operand::Operand;
use polygemm::{
    Activation, BatchedGemm, BsrAddmm, BsrPattern, Call, DType, Device, Element, Gemm, Product, Stream, Weights,
    with_element,
};

/// A problem whose A is given as blocks. A dense A is one block for each entry of the batch.
#[derive(Debug)]
struct Case {
    batch: usize,
    shape: [usize; 3],
    /// The block's shape, and the mean number of blocks in a block row.
    sparse: Option<([usize; 2], usize)>,
}

struct Epilogue {
    alpha: f64,
    beta: f64,
    /// Without one, a non-zero beta applies to the old output.
    input: Option<Operand>,
    scales: [Option<Operand>; 2],
    relu: bool,
}

impl Epilogue {
    fn random(rng: &mut Rng, dtype: DType, [batch, m, n]: [usize; 3]) -> Self {
        let rich = rng.bool();
        let mut scale = |len| {
            let scale_type = if rng.bool() { dtype } else { DType::F32 };
            (rich && dtype != DType::I32 && rng.bool()).then(|| Operand::random(rng, scale_type, [batch, 1, len]))
        };
        let scales = [scale(m), scale(n)];
        let input_shape = [[batch, m, n], [1, 1, n], [1, m, 1]][rng.usize(..3)];
        Self {
            alpha: [1.0, 1.0, -2.0][rng.usize(..3)],
            beta: [0.0, 0.0, 1.0, 1.0, 2.0][rng.usize(..5)],
            input: rng.bool().then(|| Operand::random(rng, dtype, input_shape)),
            scales,
            relu: rich && rng.bool(),
        }
    }

    fn attach<'a, O>(&'a self, product: Product<'a, O>) -> Product<'a, O> {
        let mut product =
            product.alpha(self.alpha).activation(if self.relu { Activation::Relu } else { Activation::None });
        if let Some(left) = &self.scales[0] {
            product = product.left_alpha(left.view());
        }
        if let Some(right) = &self.scales[1] {
            product = product.right_alpha(right.view());
        }
        match &self.input {
            Some(input) => product.input(self.beta, input.view()),
            None => product.accumulate(self.beta),
        }
    }

    fn apply(&self, sum: f64, old: &Operand, at @ [entry, i, j]: [usize; 3]) -> f64 {
        let scale = |side: usize, index| self.scales[side].as_ref().map_or(1.0, |scales| scales.get([entry, 0, index]));
        let value =
            self.alpha * scale(0, i) * scale(1, j) * sum + self.beta * self.input.as_ref().unwrap_or(old).get(at);
        with_element!(old.dtype, T => T::from_f64(if self.relu { value.max(0.0) } else { value }).to_f64())
    }
}

fn check(stream: &Stream, seed: u64, case: &Case) {
    let (rng, &Case { batch, shape: [m, n, k], sparse }) = (&mut Rng::with_seed(seed), case);
    let dtype =
        [DType::F32, DType::F32, DType::F64, DType::F16, DType::Bf16, DType::Bf16, DType::I8][seed as usize % 7];
    let out_type = dtype.outputs()[rng.usize(..dtype.outputs().len())];
    let [block_m, block_k] = sparse.map_or([m, k], |(block, _)| block);
    let (mut crow, mut col) = (vec![0], Vec::new());
    for _ in 0..m / block_m {
        let blocks = sparse.map_or(0, |(_, mean)| rng.usize(..=2 * mean));
        col.extend((0..blocks).map(|_| rng.usize(..k / block_k) as u32));
        crow.push(col.len() as u32);
    }
    let pattern = sparse.map(|(block, _)| BsrPattern::new(stream.device(), [m, k], block, &crow, &col).unwrap());
    let a = Operand::random(rng, dtype, [if sparse.is_some() { col.len() } else { batch }, block_m, block_k]);
    let (b, mut out) = (Operand::random(rng, dtype, [batch, k, n]), Operand::random(rng, out_type, [batch, m, n]));
    let (epilogue, old) = (Epilogue::random(rng, out_type, [batch, m, n]), out.bytes().to_vec());

    let (a_values, b_values, mut right) = (a.values(), b.values(), Vec::new());
    for (entry, i) in (0..batch).flat_map(|entry| (0..m).map(move |i| (entry, i))) {
        let mut sums = vec![0.0; n];
        let blocks = if sparse.is_some() {
            crow[i / block_m] as usize..crow[i / block_m + 1] as usize
        } else {
            entry..entry + 1
        };
        for (block, term) in blocks.flat_map(|block| (0..block_k).map(move |term| (block, term))) {
            let x = a_values[(block * block_m + i % block_m) * block_k + term];
            let row = entry * k + col.get(block).map_or(0, |&column| column as usize * block_k) + term;
            sums.iter_mut().zip(&b_values[row * n..]).for_each(|(sum, y)| *sum += x * y);
        }
        right.extend((0..n).map(|j| epilogue.apply(sums[j], &out, [entry, i, j])));
    }

    let weights = (batch == 1 && rng.bool()).then(|| Weights::new(stream.device(), b.view()).unwrap());
    let run = |out: &mut Operand, act: &mut dyn FnMut(&mut dyn Call)| match (&pattern, &weights) {
        (Some(pattern), _) => {
            act(&mut epilogue.attach(BsrAddmm::from_parts(pattern, a.view(), b.view(), out.view_mut())))
        }
        (_, Some(weights)) => act(&mut epilogue.attach(Gemm::with_weights(a.view(), weights, out.view_mut()))),
        _ => act(&mut epilogue.attach(BatchedGemm::strided(a.view(), b.view(), out.view_mut()))),
    };
    let mut kernels = Vec::new();
    run(&mut out, &mut |call| kernels = call.candidates(stream).unwrap());
    assert!(kernels.iter().any(|kernel| kernel.starts_with("portable")), "{case:?}");
    for kernel in &kernels {
        let mut plan = None;
        out.bytes().copy_from_slice(&old);
        run(&mut out, &mut |call| {
            call.run_plan(plan.insert(call.plan_kernel(stream, kernel).unwrap()), stream).unwrap()
        });
        let found = out.values();
        let wrong =
            (0..right.len()).find(|&at| found[at] != right[at]).map(|at| ([at / n, at % n], found[at], right[at]));
        assert_eq!(wrong, None, "seed {seed}: {}", plan.unwrap());
        assert!(out.gaps_equal(&old), "seed {seed}: {kernel} wrote between the rows of {case:?}");
    }
}

/// Checks `count` cases, or `POLYGEMM_TEST_ROUNDS` times as many.
fn check_all(count: u64, case: impl Fn(&mut Rng) -> Case) {
    let stream = Device::open("cpu").unwrap().stream();
    let rounds = std::env::var("POLYGEMM_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    (0..count * rounds).for_each(|seed| check(&stream, seed, &case(&mut Rng::with_seed(!seed))));
}

/// A length up to `most`, as likely to have any number of digits.
fn length(rng: &mut Rng, most: usize) -> usize {
    let length = (most as f64).powf(rng.f64()) as usize;
    if rng.u8(..4) == 0 { length.next_power_of_two() } else { length }
}

#[test]
fn small_batches() {
    check_all(350, |rng| Case {
        batch: length(rng, 40),
        shape: [length(rng, 40), length(rng, 80), length(rng, 70) - 1],
        sparse: None,
    });
}

#[test]
fn long_batches_of_tiny_products() {
    check_all(70, |rng| Case { batch: rng.usize(300..900), shape: [0; 3].map(|_| rng.usize(1..9)), sparse: None });
}

#[test]
fn one_long_side() {
    check_all(84, |rng| {
        let mut shape = [rng.usize(1100..4500), length(rng, 100), length(rng, 100)];
        rng.shuffle(&mut shape);
        Case { batch: rng.usize(1..3), shape, sparse: None }
    });
}

#[test]
fn several_passes_over_several_blocks() {
    check_all(21, |rng| {
        let mut shape = [length(rng, 110), rng.usize(260..620), rng.usize(1030..2200)];
        rng.shuffle(&mut shape[..2]);
        Case { batch: 1, shape, sparse: None }
    });
}

/// These are cut into many tasks that find their block of B packed by the one before.
#[test]
fn many_rows_past_a_few_blocks() {
    check_all(21, |rng| {
        let shape = [rng.usize(200..420), rng.usize(40..200), rng.usize(100..700)];
        Case { batch: rng.usize(1..3), shape, sparse: None }
    });
}

#[test]
fn sparse() {
    check_all(280, |rng| {
        let block = [length(rng, 40), length(rng, 70)];
        let shape = [block[0] * length(rng, 30), length(rng, 150), block[1] * length(rng, 12)];
        Case { batch: rng.usize(1..3), shape, sparse: Some((block, length(rng, 5))) }
    });
}

#[test]
fn sparse_in_several_passes() {
    check_all(42, |rng| {
        let block = [length(rng, 200), if rng.u8(..4) == 0 { rng.usize(4100..9000) } else { length(rng, 64) }];
        let shape = [block[0] * rng.usize(1..4), length(rng, 100), rng.usize(5000..18000).next_multiple_of(block[1])];
        Case { batch: 1, shape, sparse: Some((block, if block[1] > 64 { 1 } else { 10 })) }
    });
}

#[test]
fn sparse_in_the_smallest_fast_blocks() {
    check_all(140, |rng| {
        let shape = [4 * length(rng, 30), length(rng, 150), 4 * length(rng, 30)];
        Case { batch: 1, shape, sparse: Some(([4, 4], length(rng, 6))) }
    });
}

#[test]
fn a_few_columns_past_whole_vectors() {
    check_all(70, |rng| {
        let shape = [rng.usize(100..400), 16 * rng.usize(..4) + rng.usize(1..9), length(rng, 3000)];
        Case { batch: 1, shape, sparse: None }
    });
}
