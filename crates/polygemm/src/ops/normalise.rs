//! Rewriting a valid product into the one form that back ends see of all those that write the same result.

use polygemm_core::ops::{Input, Layout, Product};

use super::product::Validated;

/// Each operand's batch strides, with its stride along the output's rows. `None` marks one that has no rows.
#[inline]
fn batched(product: &mut Product, with_a: bool) -> impl Iterator<Item = (&mut [i64; 2], Option<&mut i64>)> {
    let Product { a, b, out, .. } = product;
    let all = [
        (&mut b.batch, None),
        (&mut out.layout.batch, Some(&mut out.layout.row)),
        (&mut out.input_layout.batch, Some(&mut out.input_layout.row)),
        (&mut out.left.batch, Some(&mut out.left.stride)),
        (&mut out.right.batch, None),
        (&mut a.batch, Some(&mut a.row)),
    ];
    all.into_iter().take(5 + usize::from(with_a))
}

/// Leaves only the inner batch axis if one axis can walk every operand. A sparse A has no batch strides to merge.
#[inline]
fn merge_batch_axes(product: &mut Product, with_a: bool) {
    let [outer, inner] = product.batch;
    let walks = |[outer_stride, inner_stride]: [i64; 2]| inner_stride.checked_mul(inner as i64) == Some(outer_stride);
    if outer > 1 && (inner == 1 || batched(product, with_a).all(|(batch, _)| walks(*batch))) {
        batched(product, with_a).for_each(|(batch, _)| *batch = [0, batch[usize::from(inner > 1)]]);
        product.batch = [1, outer * inner];
    }
}

/// Turns the inner batch axis into more rows, if its products share B and their rows follow each other evenly.
#[inline]
fn fold_batch_into_rows(product: &mut Product) {
    let ([outer, inner], m) = (product.batch, product.m as i64);
    let follows = |(batch, row): (&mut [i64; 2], Option<&mut i64>)| match row {
        Some(row) => m == 1 || row.checked_mul(m) == Some(batch[1]),
        None => batch[1] == 0,
    };
    if inner > 1 && !product.is_indirect() && batched(product, true).all(follows) {
        for (batch, row) in batched(product, true) {
            if let Some(row) = row.filter(|_| m == 1) {
                *row = batch[1];
            }
            *batch = [0, batch[0]];
        }
        (product.m, product.batch) = (product.m * inner, [1, outer]);
    }
}

/// Makes up the strides of axes of length 1, as [`Layout`] promises.
#[inline]
pub(super) fn complete(layout: &mut Layout, rows: u64, cols: u64) {
    let leading = |len: u64| len.next_multiple_of(16) as i64;
    match (rows, cols) {
        (1, 1) => (layout.row, layout.col) = (leading(1), 1),
        (1, _) => layout.row = if layout.col == 1 { leading(cols) } else { 1 },
        (_, 1) => layout.col = if layout.row == 1 { leading(rows) } else { 1 },
        _ => {}
    }
}

#[inline]
fn complete_all_but_a(product: &mut Product) {
    let Product { m, n, k, b, out, .. } = product;
    complete(b, *k, *n);
    complete(&mut out.layout, *m, *n);
    // A separate input keeps stride zero on such an axis, and so looks like a bias.
    if out.input == Input::Out {
        out.input_layout = out.layout;
    }
}

impl Validated<'_> {
    /// Returns whether A and B have changed places.
    #[inline(always)]
    pub(super) fn normalise_dense(&mut self) -> bool {
        let product = &self.problem.product;
        let transposed = (product.count() > 1 || product.is_column_major()) && self.fold_and_turn();
        let product = &mut self.problem.product;
        complete(&mut product.a, product.m, product.k);
        complete_all_but_a(product);
        transposed
    }

    fn fold_and_turn(&mut self) -> bool {
        let (product, mut transposed) = (&mut self.problem.product, false);
        merge_batch_axes(product, true);
        fold_batch_into_rows(product);
        // Folding a batch into a single row can make the output column-major again.
        while product.is_column_major() {
            (*product, self.args) = (product.transposed(), self.args.transposed());
            transposed = !transposed;
            fold_batch_into_rows(product);
        }
        transposed
    }

    #[inline]
    pub(super) fn normalise_sparse(&mut self, [block_m, block_k]: [u32; 2]) {
        let product = &mut self.problem.product;
        merge_batch_axes(product, false);
        // The columns of a batch are more columns if they follow each other evenly, as a linear layer's tokens do.
        let values = std::mem::take(&mut product.a);
        let mut flipped = product.transposed();
        fold_batch_into_rows(&mut flipped);
        *product = Product { a: values, ..flipped.transposed() };
        complete(&mut product.a, block_m.into(), block_k.into());
        complete_all_but_a(product);
    }
}
