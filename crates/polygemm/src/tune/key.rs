//! From a normalised problem to a workload's row, and to the keys that its result is stored under.

use std::any::Any;

use polygemm_core::{
    Error, Result,
    ops::{BsrProblem, GemmProblem, LookupProblem, Op},
};

use crate::{
    Stream,
    call::{Step, Visitor},
    workload::{Blocks, Case, Lookup, Problem},
};

/// The problem as a workload holds it, if its op is tuned.
pub(super) fn describe(problem: &dyn Any) -> Option<Problem> {
    if let Some(gemm) = problem.downcast_ref::<GemmProblem>() {
        return Some(Problem::Dense(gemm.product));
    }
    if let Some(bsr) = problem.downcast_ref::<BsrProblem>() {
        // Repeated columns can make a row longer than the matrix is wide, which a made-up pattern never is.
        let longest = u64::from(bsr.longest_row).min(bsr.block_cols());
        let count = u64::from(bsr.blocks).min(longest * bsr.block_rows()) as u32;
        let (shape, repeats) = ([bsr.block_m, bsr.block_k], bsr.repeats != 0 && longest > 1);
        return Some(Problem::Sparse(bsr.product, Blocks { shape, count, longest_row: Some(longest as u32), repeats }));
    }
    let &LookupProblem { key_type, sets, ways, capacity, key_stride, out_stride, tags, .. } = problem.downcast_ref()?;
    // A call does not tell what its keys are like, so they are taken to be those of a warm cache.
    let (queries, fill, hit_rate, invalid_rate, zipf) = (capacity, 1.0, 0.9, 0.0, false);
    Some(Problem::Lookup(Lookup {
        sets,
        ways,
        queries,
        key_type,
        key_stride,
        out_stride,
        tags,
        fill,
        hit_rate,
        invalid_rate,
        zipf,
    }))
}

/// What a result is stored under.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Key {
    /// All that a kernel's validity depends on.
    pub(super) exact: String,
    /// The same with the sizes that vary from call to call rounded up.
    pub(super) bucket: String,
}

/// Sizes up to 16 stand alone. Above that, each doubling has four buckets.
fn bucket(size: u64) -> u64 {
    if size <= 16 { size } else { size.next_multiple_of(1 << ((size - 1).ilog2() - 2)) }
}

impl Key {
    pub(super) fn of(problem: &Problem) -> Self {
        let mut columns = problem.columns();
        columns.retain(|(name, _)| !["fill", "hit_rate"].contains(name));
        let joined = |columns: &[(&str, String)]| {
            columns.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
        };
        let (exact, mut rounded) = (joined(&columns), Vec::new());
        if let Problem::Dense(product) | Problem::Sparse(product, _) = problem {
            // The columns leave packed strides out, and rounding hides whether those keep the lines aligned.
            let operands =
                [(product.a, product.dtype), (product.b, product.dtype), (product.out.layout, product.out.dtype)];
            let lines = operands.map(|(layout, dtype)| layout.line_align(dtype).to_string());
            rounded.extend([("n", bucket(product.n).to_string()), ("lines", lines.join(","))]);
            if let Problem::Sparse(_, blocks) = problem {
                let [rows, cols] = [(product.m, blocks.shape[0]), (product.k, blocks.shape[1])]
                    .map(|(len, side)| len as f64 / f64::from(side));
                let (count, longest) = (f64::from(blocks.count), blocks.longest_row.map_or(0.0, f64::from));
                // Steps of three, because by chance alone a very sparse matrix has a row of about twice the mean.
                let density = ((3.0 * (count / rows / cols).log2()).round() / 3.0).exp2();
                let imbalance = 3f64.powf((longest * rows / count).log(3.0).floor());
                rounded.extend([("density", format!("{density:.1e}")), ("imbalance", imbalance.to_string())]);
                columns.retain(|(name, _)| !["sparsity", "longest_row"].contains(name));
            } else {
                rounded.insert(0, ("m", bucket(product.m).to_string()));
            }
        }
        columns.retain(|(name, _)| rounded.iter().all(|(other, _)| other != name));
        Self { exact, bucket: joined(&[rounded, columns].concat()) }
    }
}

/// The key of the problem that a case's call becomes.
pub(super) fn of_case(case: &Case) -> Result<Key> {
    struct Describe;

    impl Visitor for Describe {
        type Output = Option<Problem>;

        fn nothing(self) -> Result<Self::Output> {
            Ok(None)
        }

        fn step<O: Op>(self, _: &Stream, step: &Step<'_, O>) -> Result<Self::Output> {
            Ok(describe(step.problem))
        }
    }
    let problem = case.visit(Describe)?.ok_or_else(|| Error::Unsupported("there is nothing to tune".into()))?;
    Ok(Key::of(&problem))
}
